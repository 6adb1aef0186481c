from sdesolve import fields

advection, dealiased_dot, wavenumbers = fields.advection, fields.dealiased_dot, fields.wavenumbers
