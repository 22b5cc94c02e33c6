# Sets JAXFLASH_ARCHITECTURES, such as "80;90", and enables CUDA if there are any.

# The environment variable counts unless -DJAXFLASH_CUDA_ARCHS is given. It is not cached, so that
# each install into the same build folder reads it anew.
if(NOT DEFINED JAXFLASH_CUDA_ARCHS)
  set(JAXFLASH_CUDA_ARCHS "$ENV{JAXFLASH_CUDA_ARCHS}")
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/architectures.py" ${JAXFLASH_CUDA_ARCHS}
  OUTPUT_VARIABLE chosen OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE complaint RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${complaint}")
elseif(complaint)
  message(WARNING "${complaint}")
endif()
string(REPLACE " " ";" JAXFLASH_ARCHITECTURES "${chosen}")
if(NOT JAXFLASH_ARCHITECTURES)
  message(STATUS "jaxflash: building for the CPU alone; JAXFLASH_CUDA_ARCHS adds GPUs")
  return()
endif()
message(STATUS "jaxflash: building for the CPU and for CUDA architectures ${chosen}")

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc nvcc PATHS ENV PATH /usr/local/cuda/bin NO_DEFAULT_PATH NO_CACHE)
  if(NOT nvcc)
    jaxflash_find_package(toolkit_folder nvidia.cu13 nvidia-cuda-nvcc)
    jaxflash_mirror("${toolkit_folder}" cuda)
    set(nvcc "${JAXFLASH_MIRROR}/cuda/bin/nvcc")
    # NVIDIA's wheels have lib/ where nvcc looks for lib64/.
    file(CREATE_LINK lib "${JAXFLASH_MIRROR}/cuda/lib64" SYMBOLIC)
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
endif()

# Before CMake tries the compiler, whose own complaints would not name the cause.
set(compiler "${CMAKE_CUDA_COMPILER}")
if(NOT compiler)
  get_filename_component(compiler "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS unused)
endif()
if(NOT compiler)
  message(FATAL_ERROR "CUDACXX is '$ENV{CUDACXX}', which is not a program. Set it to the path of "
                      "nvcc, or unset it.")
endif()
list(GET compiler 0 compiler)
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/toolkit.py" "${compiler}"
          ${JAXFLASH_CUDA_ARCHS}
  ERROR_VARIABLE complaint RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${complaint}")
endif()

# Sets `result` to nvcc's flags for these architectures, which are in rising order.
#
# The sources change only at 8.9, 9.0 and 10.0, so the architectures between two of those have the
# same PTX, and the first one's is assembled for the others too. The newest PTX is kept, and the
# driver compiles it for later chips.
function(jaxflash_cuda_flags result)
  set(ptx 0)
  set(flags "")
  foreach(architecture IN LISTS ARGN)
    foreach(change IN ITEMS 80 89 90 100)
      if(ptx LESS change AND change LESS_EQUAL architecture)
        set(ptx ${architecture})
      endif()
    endforeach()
    list(APPEND flags "--generate-code=arch=compute_${ptx},code=sm_${architecture}")
  endforeach()
  set(${result} ${flags} "--generate-code=arch=compute_${ptx},code=compute_${ptx}" PARENT_SCOPE)
endfunction()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake cannot give two architectures one PTX.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# With no link to the driver or to a shared runtime, the module imports on any machine.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
