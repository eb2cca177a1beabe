cmake_minimum_required(VERSION 3.18)
project(attn_tune_example CXX)

find_package(attn_tune CONFIG REQUIRED)

add_executable(decode decode.cpp)
target_compile_features(decode PRIVATE cxx_std_17)
target_link_libraries(decode PRIVATE attn_tune::kernels)

if(attn_tune_TARGET STREQUAL cuda) # for the example's own memory and streams
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(decode PRIVATE ON_GPU)
  target_link_libraries(decode PRIVATE CUDA::cudart)
endif()
