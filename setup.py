"""Installs sdesolve, sdekernels and sdecast."""

from pathlib import Path

from setuptools import find_packages, setup

# kernels/ is a source root, not a package: a package of that name would shadow Hugging Face's.
packages = find_packages(include=["sdesolve*", "sdecast*"]) + find_packages("kernels")

setup(
    name="sdesolve",
    version="0.2.0.dev0",
    description="Neural SDEs on fused Triton and Numba kernels, and continuous-time weather ensembles",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.12",  # as on GPU hosts with torch 2.11, which has no build for 3.15
    packages=packages,
    package_dir={"sdekernels": "kernels/sdekernels"},
    package_data={"": ["py.typed", "*.html"], "sdecast": ["models/*/*"]},
    install_requires=[
        "torch>=2.11",
        "numpy>=2",
        "numba>=0.62",
        "triton>=3.6; sys_platform == 'linux'",
        "pandas",
        "xarray>=2025.8",
        "cf_xarray",
        "cftime",
        "cf-units>=3.3",
        "pyproj",
        "scipy",
        "netCDF4",
        "zarr>=3.0.8",
        "fsspec",
        "filelock>=3.21",
        "pyyaml",
        "jinja2",
        "jsonargparse[signatures]",
        "docstring_parser",
        "safetensors",
        "matplotlib",
        "tqdm",
    ],
    extras_require={
        "grib": ["cfgrib>=0.9.15"],
        "cloud": ["gcsfs"],
        "test": [
            "pytest",
            "pytest-xdist",
            "pytest-benchmark",
            "hypothesis",
            "ruff",
            "mypy",
            "cfgrib>=0.9.15",
            "torchsde",
            "torchcde",
            "diffusers",
            "scoringrules",
        ],
        "peers": ["jax", "diffrax", "pyfftw; python_version < '3.15'"],
    },
    entry_points={"console_scripts": ["sdecast = sdecast.__main__:main"]},
)
