function(add_server_library folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_library(server_${folder} STATIC ${sources})
  target_link_libraries(server_${folder} PUBLIC ${ARGN})
endfunction()

add_library(server_log STATIC log.cc)
target_link_libraries(server_log PUBLIC proto)

add_server_library(agents server_log)
add_server_library(convert proto)
add_server_library(counters proto)
add_server_library(recording server_agents server_convert server_capture)
add_server_library(capture server_recording server_counters)
add_server_library(tensorflow server_capture proto_tensorflow)

find_package(PkgConfig REQUIRED)
pkg_check_modules(HTTP REQUIRED libevent_extra libevent_core)
add_dependency_group(http_libraries HTTP)
add_server_library(rpc server_tensorflow proto_services)
add_server_library(daemon server_rpc http_libraries)

add_executable(planetraced main.cc)
target_link_libraries(planetraced PRIVATE server_daemon)
