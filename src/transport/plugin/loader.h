#include "transport/plugin/plugin.h"
