# Fails if the kernels of one instruction set define a weak symbol outside their own namespace.
# The linker keeps any one copy of such a symbol, so code for every CPU could end up calling the
# copy that was compiled for AVX-512.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "trunkline::cpu::${ISA}::")
  message(FATAL_ERROR "${OBJECTS} defines nothing in trunkline::cpu::${ISA}")
endif()

# Weak data (V) holds no instructions. An instance of a template is the instruction set's own if
# any of its arguments is.
string(REGEX MATCHALL " W [^\n]*" weak_functions "${symbols}")
list(FILTER weak_functions EXCLUDE REGEX "trunkline::cpu::${ISA}::")
if(weak_functions)
  list(JOIN weak_functions "\n" listing)
  message(FATAL_ERROR "Make these always inline, or move them into the namespace:\n${listing}")
endif()
