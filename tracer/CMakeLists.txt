include(cuda_headers.cmake)

# The agent runs inside other people's programs, so it brings no C++ runtime and exports only C.
file(GLOB sources CONFIGURE_DEPENDS */*.cc)
add_library(agent_objects OBJECT ${sources})
set_target_properties(agent_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(agent_objects PUBLIC include)
offer_headers(agent_objects PUBLIC tracer)
target_compile_definitions(agent_objects PUBLIC PLANETRACE_NO_AUTOMATIC_START)
target_compile_options(agent_objects PRIVATE
  -fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-plt)
target_link_libraries(agent_objects PUBLIC cuda_headers Threads::Threads ${CMAKE_DL_LIBS})

set(default_sink none)
if(ANDROID)
  set(default_sink atrace)
endif()
set(PLANETRACE_DEFAULT_SINK ${default_sink} CACHE STRING "Where else scopes go: none, atrace, ftrace")
if(NOT PLANETRACE_DEFAULT_SINK MATCHES "^(none|atrace|ftrace)$")
  message(FATAL_ERROR "PLANETRACE_DEFAULT_SINK must be none, atrace or ftrace")
endif()
set_source_files_properties(platform/platform_sinks.cc PROPERTIES
  COMPILE_DEFINITIONS PLANETRACE_DEFAULT_SINK="${PLANETRACE_DEFAULT_SINK}")

add_library(agent SHARED $<TARGET_OBJECTS:agent_objects>)
set_target_properties(agent PROPERTIES
  OUTPUT_NAME planetrace LINKER_LANGUAGE C LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(agent INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(agent PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: NCCL and NVTX close the libraries that they load, and this one has a thread running.
target_link_options(agent PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete,-z,now)
if(NOT PLANETRACE_SANITIZE)
  # CMake would add libstdc++ for the C++ objects.
  target_link_options(agent PRIVATE LINKER:-z,defs,--as-needed)
endif()
