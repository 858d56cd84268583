find_package(RapidJSON REQUIRED)
find_package(PkgConfig REQUIRED)

add_folder_library(client/session proto_stream)
target_include_directories(client_session SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIRS})
pkg_check_modules(IMPORT REQUIRED sqlite3)
add_dependency_group(import_libraries IMPORT)
add_folder_library(client/import client_session proto_analysis tracer_launchers)
target_link_libraries(client_import PRIVATE import_libraries)
target_include_directories(client_import SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIRS})
add_folder_library(client/export client_session proto_analysis proto_perfetto)

add_folder_library(client/async proto_base proto_clock)
add_folder_library(client/discovery proto_clock proto_sockets)
target_include_directories(client_discovery SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIRS})
add_folder_library(client/transport client_async client_discovery client_import proto_tensorflow)
# Linked privately, so that gRPC's stubs stay out of every other folder.
target_link_libraries(client_transport PRIVATE proto_services)
add_folder_library(client/steps client_session proto_analysis)
add_folder_library(client/capture client_steps client_transport)
# In a unity build, g++ 12 takes a coroutine's frame for a class that a header shares.
foreach(target client_transport client_capture)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endforeach()

add_folder_library(client/scan client_session proto_summary)
add_folder_library(client/replay client_scan)
add_folder_library(client/diagnose client_replay)
add_folder_library(client/report client_diagnose client_export proto_pprof)
include(report/page/embed.cmake)
add_folder_library(client/tables client_scan)
target_include_directories(client_tables SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIRS})

add_folder_library(client/stacks client_session proto_analysis)
target_include_directories(client_stacks SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIRS})
add_folder_library(client/watch client_session proto_scan)
target_include_directories(client_watch SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIRS})

add_folder_library(client/commands client_capture client_export client_import client_report
                   client_stacks client_tables client_watch)

add_executable(planetrace main.cc)
target_link_libraries(planetrace PRIVATE client_commands)
