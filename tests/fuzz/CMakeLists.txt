add_library(fuzz_targets OBJECT import_targets.cc targets.cc)
target_link_libraries(fuzz_targets PUBLIC client_discovery client_import import_libraries
                      server_agents server_convert)

add_executable(fuzz_tests flight_properties_test.cc import_properties_test.cc
               nsight_properties_test.cc plain_json_test.cc replay_test.cc
               sample_properties_test.cc)
target_link_libraries(fuzz_tests PRIVATE fuzz_targets GTest::gmock_main)
target_compile_definitions(fuzz_tests PRIVATE TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")

if(PLANETRACE_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzzer.cc)
  target_link_libraries(fuzzer PRIVATE fuzz_targets -fsanitize=fuzzer)
endif()
