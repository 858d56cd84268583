include(dependencies.cmake)

# Compiles proto/NAME.proto for each NAME into a library of messages, or of gRPC stubs.
function(add_proto_library target flavour)
  set(suffix pb)
  if(flavour STREQUAL grpc)
    set(suffix grpc.pb)
  endif()
  set(generated ${PROJECT_BINARY_DIR}/generated/${target})
  file(MAKE_DIRECTORY ${generated})
  add_library(${target} STATIC)
  foreach(name ${ARGN})
    set(output ${generated}/proto/${name}.${suffix})
    add_custom_command(
      OUTPUT ${output}.cc ${output}.h
      COMMAND ${PROTOC} -I ${PROJECT_SOURCE_DIR} --plugin=protoc-gen-grpc=${GRPC_PLUGIN}
              --${flavour}_out=${generated} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto
      DEPENDS ${name}.proto)
    target_sources(${target} PRIVATE ${output}.cc)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC ${generated})
  target_compile_options(${target} PRIVATE -w)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
endfunction()

add_proto_library(proto_messages cpp xplane chunk session profiler spool)
target_link_libraries(proto_messages PUBLIC base_libraries)
add_proto_library(proto_perfetto cpp perfetto)
target_link_libraries(proto_perfetto PUBLIC base_libraries)
add_proto_library(proto_pprof cpp pprof)
target_link_libraries(proto_pprof PUBLIC base_libraries)
add_proto_library(proto_tensorflow cpp tensorflow_profiler)
target_link_libraries(proto_tensorflow PUBLIC base_libraries)
add_proto_library(proto_services grpc profiler tensorflow_profiler)
target_link_libraries(proto_services PUBLIC proto_messages proto_tensorflow grpc_libraries)

add_folder_library(proto/base proto_messages tracer_abi)
add_folder_library(proto/clock proto_messages)
add_folder_library(proto/xplane proto_base)
add_folder_library(proto/stream proto_clock proto_xplane)
add_folder_library(proto/analysis proto_xplane)
add_folder_library(proto/scan proto_analysis proto_stream)
