include_directories(.)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

add_library(decoding OBJECT ffi/buffers.cc ffi/decode.cc)
target_include_directories(decoding SYSTEM PUBLIC "${JAXFLASH_MIRROR}/jaxlib")
# GCC reports this from XLA's headers although they are system headers.
target_compile_options(decoding PUBLIC -Wno-return-type)

function(jaxflash_add_module name)
  nanobind_add_module(${name} STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
                      NB_DOMAIN jaxflash ${ARGN})
  target_link_libraries(${name} PRIVATE decoding)
  target_compile_definitions(${name} PRIVATE JAXFLASH_JAXLIB_VERSION="${JAXFLASH_JAXLIB_VERSION}")
  install(TARGETS ${name} LIBRARY DESTINATION jaxflash)
endfunction()

# jaxflash._cpu

jaxflash_add_module(_cpu python/cpu_module.cc ffi/cpu_handlers.cc ffi/write_rows.cc
  cpu/dispatch.cc cpu/forward_plan.cc cpu/instruction_set.cc cpu/parallel.cc cpu/segments.cc
  cpu/classifier.cc cpu/functions.cc cpu/gradient_sums.cc cpu/interpreter.cc cpu/schedule.cc)
# Without this, a choice between two floats is a branch, and its loop is not vectorised.
set_source_files_properties(cpu/gradient_sums.cc PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

# Compiles the one CPU kernel once more, into a namespace of its own, with further flags.
function(jaxflash_add_instruction_set name)
  add_library(cpu_${name} OBJECT cpu/kernel/kernels.cc)
  target_compile_definitions(cpu_${name} PRIVATE JAXFLASH_INSTRUCTION_SET=${name})
  target_compile_options(cpu_${name} PRIVATE -O3 -ffp-contract=fast -fno-trapping-math
                         -fno-math-errno ${ARGN})
  target_link_libraries(_cpu PRIVATE cpu_${name})
endfunction()

jaxflash_add_instruction_set(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" JAXFLASH_TARGETS_X86)
if(JAXFLASH_TARGETS_X86)
  jaxflash_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  jaxflash_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

# jaxflash._cuda

if(NOT JAXFLASH_ARCHITECTURES)
  return()
endif()

list(JOIN JAXFLASH_ARCHITECTURES " " architectures)
jaxflash_add_module(_cuda python/cuda_module.cc ffi/cuda_handlers.cc)
target_compile_definitions(_cuda PRIVATE JAXFLASH_CUDA_ARCHS="${architectures}"
                           JAXFLASH_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
# The static runtime's symbols stay private, whatever other runtime the process has loaded.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:--as-needed")

# Kernels for users' functions are compiled from these at run time.
install(DIRECTORY core DESTINATION jaxflash/include)
install(DIRECTORY cuda/kernels DESTINATION jaxflash/include/cuda)

# Where nvcc leaves its PTX for the emulator.
set(JAXFLASH_PTX_FOLDER "${PROJECT_BINARY_DIR}/ptx")

# `flags` choose the architectures, and the sources follow.
function(jaxflash_add_cuda_library name flags)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;${flags}>")
  target_link_libraries(_cuda PRIVATE ${name})
  set(JAXFLASH_CUDA_LIBRARIES ${JAXFLASH_CUDA_LIBRARIES} ${name} PARENT_SCOPE)
  if(JAXFLASH_EMULATOR)
    file(MAKE_DIRECTORY "${JAXFLASH_PTX_FOLDER}/${name}")
    target_compile_options(${name} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${JAXFLASH_PTX_FOLDER}/${name}>")
  endif()
endfunction()

jaxflash_cuda_flags(flags ${JAXFLASH_ARCHITECTURES})
jaxflash_add_cuda_library(cuda_simt "${flags}" cuda/launch/simt.cu)

# nvcc takes longer over the headers than over these files' kernels, so they are compiled as one.
file(GLOB small CONFIGURE_DEPENDS cuda/launch/*.cu)
list(FILTER small EXCLUDE REGEX "/(decode|simt)\\.cu$")
list(TRANSFORM small REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" includes ${small})
file(CONFIGURE OUTPUT small_kernels.cu CONTENT "@includes@" @ONLY)

set(distinct ${JAXFLASH_ARCHITECTURES})
if(80 IN_LIST distinct)
  # Code for 8.6 gains only the doubled rate of float32, which matters to the FMA kernels alone.
  list(REMOVE_ITEM distinct 86)
endif()
jaxflash_cuda_flags(flags ${distinct})
file(GLOB sources CONFIGURE_DEPENDS cuda/launch/*.cc cuda/launch/sm80/*/*.cu)
jaxflash_add_cuda_library(cuda_common "${flags}"
  ${sources} cuda/launch/decode.cu "${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu")
target_compile_definitions(cuda_common PRIVATE JAXFLASH_CUDA_ARCHS="${architectures}")

if(90 IN_LIST JAXFLASH_ARCHITECTURES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/launch/sm90/*.cu)
  # These need the features of 90a, which no other chip has.
  jaxflash_add_cuda_library(cuda_sm90 --generate-code=arch=compute_90a,code=sm_90a ${sources})
  target_compile_definitions(cuda_common PRIVATE JAXFLASH_HAS_SM90)
endif()

if(JAXFLASH_EMULATOR)
  add_subdirectory(../tests/emulator emulator)
endif()
