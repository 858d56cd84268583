# A stand-in CUDA stack; see README.md. Building fake_cuda_job builds all of it.

set(fakes_dir ${CMAKE_BINARY_DIR}/tests/fakes)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${fakes_dir})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET default)
include_directories(${CMAKE_CURRENT_SOURCE_DIR}/../..)
link_libraries(cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
# RPATH outranks LD_LIBRARY_PATH, so a machine's real libraries never take the stand-ins' place.
add_link_options(LINKER:--disable-new-dtags)

# Builds one plain file, with its name as its soname, so that tests can copy it anywhere.
function(add_fake_library target path)
  cmake_path(GET path FILENAME file)
  cmake_path(GET path PARENT_PATH folder)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME ${file} LIBRARY_OUTPUT_DIRECTORY ${fakes_dir}/${folder})
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
endfunction()

add_fake_library(fake_cuda libcuda.so.1 cuda/driver.cc)
add_fake_library(fake_nvml nvml/libnvidia-ml.so.1 nvml/nvml.cc)
add_fake_library(fake_android android/libandroid.so android/android.cc)
add_fake_library(fake_android_incomplete android-incomplete/libandroid.so android/android.cc)
target_compile_definitions(fake_android_incomplete PRIVATE FAKE_INCOMPLETE_ATRACE)
add_fake_library(fake_nccl libnccl.so.2 nccl/nccl.cc nccl/plugin.cc nccl/proxy.cc)
target_link_libraries(fake_nccl PRIVATE fake_cuda)
add_fake_library(cupti_recorder librecorder.so ../gpu/recorder.cc)

add_library(fake_cupti_objects OBJECT
  cupti/api.cc cupti/buffers.cc cupti/config.cc cupti/entry.cc cupti/names.cc cupti/records.cc
  cupti/scoped_api.cc cupti/tracer.cc)
target_compile_options(fake_cupti_objects PRIVATE -fno-semantic-interposition)

add_executable(fake_cuda_job
  job/cuda_commands.cc job/main.cc job/nccl_commands.cc job/nvtx_commands.cc
  job/profiler_commands.cc)
target_link_libraries(fake_cuda_job PRIVATE fake_cuda fake_nccl)
add_dependencies(fake_cuda_job fake_nvml cupti_recorder)

foreach(major 12 13)
  add_fake_library(fake_cudart_${major} libcudart.so.${major} cuda/runtime.cc)
  target_compile_definitions(fake_cudart_${major} PRIVATE FAKE_CUDART_VERSION=${major}000)
  target_link_libraries(fake_cudart_${major} PRIVATE fake_cuda)
  add_fake_library(fake_cupti_${major} cupti/libcupti.so.${major}
    $<TARGET_OBJECTS:fake_cupti_objects>)
  # As in the real one, each symbol's version is the library's name.
  file(CONFIGURE OUTPUT cupti-${major}.map CONTENT "libcupti.so.${major} { global: *; };")
  target_link_options(fake_cupti_${major} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/cupti-${major}.map)
  add_dependencies(fake_cuda_job fake_cudart_${major} fake_cupti_${major})
endforeach()

add_fake_library(fake_kineto frameworks/libkineto.so frameworks/profiler.cc)
target_compile_definitions(fake_kineto PRIVATE FAKE_KINETO)
target_link_libraries(fake_kineto PRIVATE fake_cupti_13)
add_fake_library(fake_xla_old frameworks/old/xla_cuda_plugin.so frameworks/profiler.cc)
add_fake_library(fake_xla_new frameworks/new/xla_cuda_plugin.so frameworks/profiler.cc)
target_compile_definitions(fake_xla_new PRIVATE FAKE_XLA_SHARES_CUPTI)
add_fake_library(fake_nccl_profiler frameworks/libnccl-profiler.so frameworks/nccl_profiler.cc)
add_dependencies(fake_cuda_job fake_kineto fake_xla_old fake_xla_new fake_nccl_profiler)
