#include "transport/plugin/plugin.h"
#define plugin_offer plugin_choice
#define plugin_offer_of plugin_choice_of
#define plugin_offers_match plugin_choices_match
#define plugin_offer_describe plugin_choice_describe
