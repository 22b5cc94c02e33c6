# csrc/cuda as PTX, linked to the interpreter in place of the CUDA runtime. scripts/emulate builds it.
cmake_minimum_required(VERSION 3.26...4.1)
set(ARCHITECTURE 90 CACHE STRING "80 or 90")
string(REPLACE 90 90a CMAKE_CUDA_ARCHITECTURES ${ARCHITECTURE}-virtual)
project(jaxflash_emulator LANGUAGES CXX CUDA)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../..")

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
include("${root}/cmake/packages.cmake")
jaxflash_find_package(cutlass_folder cutlass_library nvidia-cutlass)
jaxflash_mirror("${cutlass_folder}/source/include" cutlass)

include_directories("${root}/csrc")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
                    "${JAXFLASH_MIRROR}/jaxlib" "${JAXFLASH_MIRROR}/cutlass")
add_compile_definitions(ARCHITECTURE=${ARCHITECTURE} JAXFLASH_CUDA_ARCHS="${ARCHITECTURE}")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress=false>"
  "$<$<COMPILE_LANGUAGE:CXX>:-march=native;-fwrapv;-fno-strict-aliasing;-Wno-return-type>")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${root}/csrc/cuda/*.cu" *.cc)
if(ARCHITECTURE EQUAL 90)
  add_compile_definitions(JAXFLASH_HAS_SM90)
else()
  list(FILTER sources EXCLUDE REGEX /cuda/sm90/)
endif()
add_library(emulator MODULE ${sources} "${root}/csrc/ffi/buffers.cc" "${root}/csrc/ffi/decode.cc")
target_link_options(emulator PRIVATE LINKER:-Bsymbolic)
