add_library(server_log STATIC log.cc)
offer_headers(server_log PUBLIC server/log.h)
target_link_libraries(server_log PUBLIC proto_base)

# The agent has the same sampler among its own objects.
add_folder_library(tracer/stacks tracer_abi)
find_package(PkgConfig REQUIRED)
pkg_check_modules(UNWIND REQUIRED libdw absl_demangle_internal)
add_dependency_group(unwind_libraries UNWIND)
add_folder_library(server/stacks proto_xplane tracer_abi unwind_libraries)
include(stacks/system_calls.cmake)
add_folder_library(server/convert server_stacks)
add_folder_library(server/counters server_convert)
add_folder_library(server/agents server_counters server_log tracer_abi)
add_folder_library(server/recording server_agents server_convert)
add_folder_library(server/outside server_recording tracer_launchers tracer_stacks)
add_folder_library(server/history server_recording server_counters)
add_folder_library(server/capture proto_summary server_history server_outside)
add_folder_library(server/tensorflow server_capture proto_tensorflow)

# Linked privately, so that gRPC's stubs stay out of every other folder.
add_folder_library(server/rpc server_tensorflow)
target_link_libraries(server_rpc PRIVATE proto_services proto_sockets)

pkg_check_modules(HTTP REQUIRED libevent_extra libevent_core)
add_dependency_group(http_libraries HTTP)
add_folder_library(server/daemon server_rpc http_libraries)

add_executable(planetraced main.cc)
target_link_libraries(planetraced PRIVATE server_daemon)
