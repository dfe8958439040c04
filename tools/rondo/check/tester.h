/* The child's side of `rondo check`: it holds the communicator under test, and runs the tests. */
#pragma once

/*
 * Replies to each test that comes on the socket. When the other end hangs up, even during a test,
 * it aborts the communicator, so that no kernel is left running.
 */
void tester_serve(int socket);
