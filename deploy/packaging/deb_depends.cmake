# Run by cpack: the .deb depends on the newest glibc that its files ask for. dpkg-shlibdeps would
# name 2.34 for every function that moved into libc then, and cannot read a cross build.
file(GLOB files ${CPACK_PLANETRACE_BUILD}/bin/* ${CPACK_PLANETRACE_BUILD}/lib/libplanetrace.so)
execute_process(COMMAND ${CPACK_OBJDUMP_EXECUTABLE} -p ${files} OUTPUT_VARIABLE headers
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "GLIBC_[0-9.]+" versions "${headers}")
list(SORT versions COMPARE NATURAL)
list(GET versions -1 newest)
string(REPLACE GLIBC_ "" newest ${newest})
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${newest})")
