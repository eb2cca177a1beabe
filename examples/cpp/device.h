// The example's memory and clock: CUDA's runtime for a CUDA bundle, else the host's.
#pragma once

#include <dlpack/dlpack.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>

#ifdef ON_GPU
#include <cuda_runtime_api.h>

constexpr DLDevice kDevice{kDLCUDA, 0};

inline void cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline cudaStream_t stream() {
  static cudaStream_t made = nullptr;
  if (!made) cuda(cudaStreamCreate(&made));
  return made;
}

inline void *allocate(size_t bytes) {
  void *memory;
  cuda(cudaMalloc(&memory, bytes));
  return memory;
}

inline void release(void *memory) { cudaFree(memory); }

inline void copy(void *to, const void *from, size_t bytes) {
  cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  cuda(cudaStreamSynchronize(stream()));
}

// Captures the work as a CUDA graph, and times each replay on the device.
inline std::function<double()> timer_us(const std::function<void()> &work) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaEvent_t start, end;
  cuda(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal));
  work();
  cuda(cudaStreamEndCapture(stream(), &graph));
  cuda(cudaGraphInstantiate(&executable, graph, 0));
  cuda(cudaEventCreate(&start));
  cuda(cudaEventCreate(&end));
  return [=] {
    float ms;
    cuda(cudaGraphLaunch(executable, stream()));  // keeps the device busy while the timed one is queued
    cuda(cudaEventRecord(start, stream()));
    cuda(cudaGraphLaunch(executable, stream()));
    cuda(cudaEventRecord(end, stream()));
    cuda(cudaEventSynchronize(end));
    cuda(cudaEventElapsedTime(&ms, start, end));
    return 1e3 * ms;
  };
}

#else

constexpr DLDevice kDevice{kDLCPU, 0};

inline void *stream() { return nullptr; }
inline void *allocate(size_t bytes) { return operator new(bytes, std::align_val_t{64}); }
inline void release(void *memory) { operator delete(memory, std::align_val_t{64}); }
inline void copy(void *to, const void *from, size_t bytes) { std::memcpy(to, from, bytes); }

inline std::function<double()> timer_us(const std::function<void()> &work) {
  return [=] {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  };
}

#endif
