# The CUDA selection library. It includes no torch or Python header, so one build serves every version of both.
cmake_minimum_required(VERSION 3.24)

# Machine code for Turing, Ampere, Hopper and Blackwell, and PTX for later GPUs.
# CUDAARCHS in the environment overrides this.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100)
endif()
set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build")

project(fusedloss LANGUAGES CUDA)

add_library(fusedloss_select SHARED csrc/select.cu)
set_target_properties(fusedloss_select PROPERTIES
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
)
# Without contraction the tail's size and shares round as they do in torch.
target_compile_options(fusedloss_select PRIVATE --fmad=false --threads=0 -Xcompiler=-Wall,-Wextra)
# Our copy of the CUDA runtime must not stand in for torch's, or the reverse.
target_link_options(fusedloss_select PRIVATE LINKER:--exclude-libs,ALL)
