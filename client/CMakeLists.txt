find_package(RapidJSON REQUIRED)

add_folder_library(client/session proto_xplane)
target_include_directories(client_session SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIRS})
add_folder_library(client/export client_session proto_perfetto)

add_folder_library(client/cluster client_session proto_services)

add_folder_library(client/report client_export proto_pprof)
include(report/page/embed.cmake)

add_folder_library(client/commands client_cluster client_export client_report)

add_executable(planetrace main.cc)
target_link_libraries(planetrace PRIVATE client_commands)
