#include "rondo/info/pytorch.h"

#include "rondo/commands.h"
#include "rondo/run/launch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* The working folder is taken off the path, so that no file there is run in a package's place. */
static const char program[] =
    "import sys\n"
    "sys.path = [folder for folder in sys.path if folder]\n"
    "from importlib.util import find_spec\n"
    "if not find_spec('torch'):\n"
    "    print('PyTorch: none, for the python3 on PATH')\n"
    "elif not find_spec('_rondo_autoload'):\n"
    "    print('PyTorch: does not see the backend: install Rondo with the python3 on PATH')\n"
    "else:\n"
    "    from rondo.pytorch.info import describe\n"
    "    print('PyTorch:', describe())\n";

void print_pytorch(void) {
    fflush(stdout);
    const pid_t child = fork_dependant(SIGKILL);
    if (child == 0) {
        python_package_expose();
        execlp("python3", "python3", "-c", program, NULL);
        _exit(EXIT_FAILURE);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
        puts("PyTorch: unknown: there is no python3 on PATH, or it failed");
    }
}
