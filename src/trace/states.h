#include "trace/recorder.h"
