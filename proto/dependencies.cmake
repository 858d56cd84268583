# Defines the targets `base_libraries`, `grpc_libraries` and `event_libraries`.
find_package(PkgConfig REQUIRED)
pkg_check_modules(BASE REQUIRED protobuf libzstd zlib re2 absl_statusor absl_flat_hash_map
                  absl_str_format absl_time absl_synchronization absl_random_random)
pkg_check_modules(GRPC REQUIRED grpc++ libssl libcrypto)
pkg_check_modules(EVENT REQUIRED libevent_core)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_PLUGIN grpc_cpp_plugin REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)

function(add_dependency_group target prefix)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${${prefix}_INCLUDE_DIRS})
  target_link_directories(${target} INTERFACE ${${prefix}_LIBRARY_DIRS})
  if(PLANETRACE_STATIC)
    set(archives ${ARGN} ${${prefix}_STATIC_LIBRARIES})
    list(REMOVE_ITEM archives pthread dl rt m)
    list(REMOVE_DUPLICATES archives)
    list(TRANSFORM archives REPLACE "(.+)" "-l:lib\\1.a")
    list(JOIN archives "," archives)
    # One group, since the archives refer to each other in cycles.
    target_link_libraries(${target} INTERFACE "-Wl,--start-group,${archives},--end-group")
    target_link_options(${target} INTERFACE -static-libstdc++ -static-libgcc -Wl,--gc-sections)
  else()
    target_link_libraries(${target} INTERFACE ${ARGN} ${${prefix}_LIBRARIES})
  endif()
  target_link_libraries(${target} INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

add_dependency_group(base_libraries BASE)
target_include_directories(base_libraries SYSTEM INTERFACE ${UTFCPP_INCLUDE_DIR})
# gRPC's own package file leaves out that it needs protobuf.
add_dependency_group(grpc_libraries GRPC grpc++_reflection protobuf)
add_dependency_group(event_libraries EVENT)
