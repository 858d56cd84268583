# Gives server_stacks the names of this architecture's system calls, from the C library's header.
execute_process(COMMAND ${CMAKE_C_COMPILER} -dM -E -include sys/syscall.h -x c /dev/null
                OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "#define SYS_[a-z0-9_]+" cases "${macros}")
list(SORT cases)
list(TRANSFORM cases REPLACE "#define SYS_(.+)" "case SYS_\\1: return \"\\1\"@semicolon@\n")
list(JOIN cases "" cases)
set(semicolon ";")
set(generated ${PROJECT_BINARY_DIR}/generated/server_stacks)
file(CONFIGURE OUTPUT ${generated}/system_call_cases.inc CONTENT "${cases}" @ONLY)
target_include_directories(server_stacks PRIVATE ${generated})
