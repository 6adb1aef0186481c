"""The kernels. Each is written once, as a `Program`, beside its launcher and its autograd wrapper."""
