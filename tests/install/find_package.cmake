# Installs the build in BUILD and moves the copy, then builds and runs consumer/ against it.
set(folder ${BUILD}/find_package)
file(REMOVE_RECURSE ${folder})
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/installed
                COMMAND_ERROR_IS_FATAL ANY)
file(RENAME ${folder}/installed ${folder}/moved)
execute_process(COMMAND ${CMAKE_CTEST_COMMAND}
                        --build-and-test ${CMAKE_CURRENT_LIST_DIR}/consumer ${folder}/consumer
                        --build-generator ${GENERATOR}
                        --build-options -DCMAKE_PREFIX_PATH=${folder}/moved
                                        -DCMAKE_CXX_COMPILER=${CXX} -DCUDAToolkit_ROOT=${CUDA_ROOT}
                        --test-command consumer
                COMMAND_ERROR_IS_FATAL ANY)
