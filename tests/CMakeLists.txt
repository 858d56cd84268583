find_package(GTest REQUIRED)
include_directories(${PROJECT_SOURCE_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# build/tests/FOLDER_tests holds every test under tests/FOLDER.
function(add_unit_tests folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE ${ARGN} GTest::gmock_main)
  target_compile_options(${folder}_tests PRIVATE -O0)
  target_compile_definitions(${folder}_tests PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
endfunction()

if(PLANETRACE_SANITIZE STREQUAL thread)
  add_library(visible_locks STATIC fakes/visible_locks.cc)
  target_link_libraries(proto_base INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,visible_locks>)
  target_link_options(proto_base INTERFACE LINKER:--exclude-libs,libvisible_locks.a)
endif()

# The jobs that tests run.
add_subdirectory(fakes)
add_executable(beacon_job support/beacon_job.cc)
target_link_libraries(beacon_job PRIVATE agent)
add_executable(sink_job support/sink_job.cc)
target_link_libraries(sink_job PRIVATE agent)
add_dependencies(sink_job fake_android fake_android_incomplete)
add_executable(scripted_job e2e/job/hazard_commands.cc e2e/job/main.cc e2e/job/tracing_commands.cc)
target_link_libraries(scripted_job PRIVATE agent cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
add_library(unloaded MODULE e2e/job/library.c)
target_link_libraries(unloaded PRIVATE agent)
add_dependencies(scripted_job unloaded)

# `tests/sanitize agent` builds no more than that.
if(NOT PLANETRACE_CLIENT OR NOT PLANETRACE_DAEMON)
  return()
endif()

add_unit_tests(proto proto_analysis proto_clock proto_xplane)
add_unit_tests(client client_commands)
add_unit_tests(server server_capture cuda_headers)
add_unit_tests(tracer agent_objects server_agents)
add_subdirectory(fuzz)

add_executable(skewed_daemon support/skewed_daemon.cc)
target_link_libraries(skewed_daemon PRIVATE server_daemon)
# An interpreter loads it, so it needs position-independent copies of what it tests.
file(GLOB probed CONFIGURE_DEPENDS ../tracer/stacks/python_*.cc)
add_library(stack_probe MODULE support/stack_probe.cc ${probed}
  ../tracer/stacks/process_memory.cc ../server/stacks/line_table.cc)
set_target_properties(stack_probe PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
add_executable(synthetic_session bench/synthetic_session.cc)
target_link_libraries(synthetic_session PRIVATE client_session)
file(GLOB simulator CONFIGURE_DEPENDS bench/scoreboard/simulator/*.cc)
add_executable(simulated_job ${simulator})
target_link_libraries(simulated_job PRIVATE client_session)
set_target_properties(simulated_job PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
add_executable(scope_cost bench/scope_cost.cc)
target_link_libraries(scope_cost PRIVATE agent cuda_headers ${CMAKE_DL_LIBS})
