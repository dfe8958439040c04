/* Words in structs that kernels share, and that therefore cannot be declared atomic. */
#pragma once

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_SEQ_CST)
