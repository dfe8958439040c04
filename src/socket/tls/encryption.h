/* Whether a communicator encrypts, and with which key. No lock is needed. */
#pragma once

#include "config/settings.h"

#include <stdint.h>

/*
 * Completes `settings->encryption`, from RONDO_ENCRYPT and the process's key. Fails if encryption
 * is asked for and cannot be had.
 */
rondo_status encryption_choose(struct settings *settings);

/* Tells keys apart without revealing them. It is 0 only if encryption is off. */
uint32_t encryption_fingerprint(const struct encryption *encryption);
