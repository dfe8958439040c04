/* Registered memory, and messages over a connection. */
#ifndef RONDO_UCX_TRANSFER_H
#define RONDO_UCX_TRANSFER_H

int transfer_register(void *connection, void *data, int bytes, int kind, void **region);
int transfer_deregister(void *connection, void *region);
int transfer_send(void *sender, void *data, int bytes, int tag, void *region, void **posted);
int transfer_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                     void **posted);
int transfer_flush(void *receiver, int count, void **data, int *bytes, void **regions,
                   void **request);
int transfer_test(void *request, int *is_done, int *bytes);

#endif
