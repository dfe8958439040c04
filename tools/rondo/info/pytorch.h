/* What `rondo info` says about PyTorch. */
#pragma once

/* Asks the python3 with which `rondo run` would start a script. */
void print_pytorch(void);
