#include "topology/pci.h"

#include "gpu/driver.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct pci_text pci_address_text(struct pci_address address) {
    struct pci_text text;
    snprintf(text.string, sizeof text.string, "%04x:%02x:%02x.%x", address.domain, address.bus,
             address.device, address.function);
    return text;
}

static bool read_field(const char **text, const char *endings, unsigned *value) {
    if (!isxdigit((unsigned char)**text)) {
        return false;
    }
    char *end = NULL;
    *value = (unsigned)strtoul(*text, &end, 16);
    *text = *end ? end + 1 : end;
    return strchr(endings, *end) != NULL;
}

bool pci_address_in_path(const char *path, struct pci_address *address) {
    bool is_found = false;
    for (const char *part = path; *part; part += strspn(part, "/")) {
        const char *text = part;
        struct pci_address read;
        if (read_field(&text, ":", &read.domain) && read_field(&text, ":", &read.bus) &&
            read_field(&text, ".", &read.device) && read_field(&text, "/", &read.function)) {
            *address = read;
            is_found = true;
        }
        part += strcspn(part, "/");
    }
    return is_found;
}

rondo_status pci_address_of_gpu(int ordinal, struct pci_address *address) {
    int domain = 0;
    int bus = 0;
    int device = 0;
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&domain, CU_DEVICE_PCI_DOMAIN, ordinal));
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&bus, CU_DEVICE_PCI_BUS, ordinal));
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&device, CU_DEVICE_PCI_DEVICE, ordinal));
    *address = (struct pci_address){(unsigned)domain, (unsigned)bus, (unsigned)device, 0};
    return RONDO_OK;
}
