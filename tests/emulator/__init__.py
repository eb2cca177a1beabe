"""Runs generated CUDA on the CPU, so that GPU kernels are tested on machines without a GPU.

The host code is the real one. The kernel's source is compiled by g++ against cuda_shim.h, and machine.cpp runs it:
it checks every access against the call's tensors, defers asynchronous copies, and finds deadlocks.
"""
