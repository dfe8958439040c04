/*
 * The loader exits unless every name of MPIwrapper's ABI exists, though XLA uses few. Here are the
 * rest, and the names by which the loader checks the library.
 */
#include "xla/job.h"

#include <stdio.h>

RONDO_API const int mpiabi_version_major = 2;
RONDO_API const int mpiabi_version_minor = 10;
RONDO_API const int mpiabi_version_patch = 0;
RONDO_API const int mpiwrapper_version_major = RONDO_VERSION_MAJOR;
RONDO_API const int mpiwrapper_version_minor = RONDO_VERSION_MINOR;
RONDO_API const int mpiwrapper_version_patch = RONDO_VERSION_PATCH;

RONDO_API const int MPIABI_SUCCESS = MPI_SUCCESS;
RONDO_API struct member *const MPIABI_COMM_WORLD = &job_world;

/* The loader calls it. jaxlib has no Fortran, so there is nothing to export. */
RONDO_API void mpiwrapper_export_fortran_constants_(void);
void mpiwrapper_export_fortran_constants_(void) {
}

static int refuse_function(const char *name) {
    char text[MPI_MAX_ERROR_STRING];
    snprintf(text, sizeof text, "%s: Rondo is not an MPI, and has only what JAX calls", name);
    rondo_report_error(RONDO_ERROR_USAGE, text);
    return MPI_UNSUPPORTED;
}

/* No argument is read, so each is defined without any. */
#define DEFINE_FUNCTION(symbol, name)                                                              \
    RONDO_API int symbol(void);                                                                    \
    int symbol(void) {                                                                             \
        return refuse_function(name);                                                              \
    }

/* A function, an extension, and a constant, whose value is that of no type and no operator. */
#define F(name) DEFINE_FUNCTION(MPIABI_##name, "MPI_" #name)
#define X(name) DEFINE_FUNCTION(MPIXABI_##name, "MPIX_" #name)
#define C(name) RONDO_API const uintptr_t MPIABI_##name = UINTPTR_MAX;

/* clang-format off */
F(Abort) F(Accumulate) F(Add_error_class) F(Add_error_code) F(Add_error_string) F(Aint_add)
F(Aint_diff) F(Allgatherv) F(Alloc_mem) F(Alltoall) F(Alltoallv) F(Alltoallw) F(Barrier) F(Bcast)
F(Bsend) F(Bsend_init) F(Buffer_attach) F(Buffer_detach) F(Cancel) F(Cart_coords) F(Cart_create)
F(Cart_get) F(Cart_map) F(Cart_rank) F(Cart_shift) F(Cart_sub) F(Cartdim_get) F(Close_port)
F(Comm_accept) F(Comm_c2f) F(Comm_call_errhandler) F(Comm_compare) F(Comm_connect) F(Comm_create)
F(Comm_create_errhandler) F(Comm_create_group) F(Comm_create_keyval) F(Comm_delete_attr)
F(Comm_disconnect) F(Comm_dup) F(Comm_dup_with_info) F(Comm_f2c) F(Comm_free_keyval)
F(Comm_get_attr) F(Comm_get_errhandler) F(Comm_get_info) F(Comm_get_name) F(Comm_get_parent)
F(Comm_group) F(Comm_idup) F(Comm_join) F(Comm_remote_group) F(Comm_remote_size) F(Comm_set_attr)
F(Comm_set_errhandler) F(Comm_set_info) F(Comm_set_name) F(Comm_spawn) F(Comm_spawn_multiple)
F(Comm_split_type) F(Comm_test_inter) F(Compare_and_swap) F(Dims_create) F(Dist_graph_create)
F(Dist_graph_create_adjacent) F(Dist_graph_neighbors) F(Dist_graph_neighbors_count)
F(Errhandler_c2f) F(Errhandler_f2c) F(Errhandler_free) F(Error_class) F(Exscan) F(Fetch_and_op)
F(File_c2f) F(File_call_errhandler) F(File_close) F(File_create_errhandler) F(File_delete)
F(File_f2c) F(File_get_amode) F(File_get_atomicity) F(File_get_byte_offset) F(File_get_errhandler)
F(File_get_group) F(File_get_info) F(File_get_position) F(File_get_position_shared) F(File_get_size)
F(File_get_type_extent) F(File_get_view) F(File_iread) F(File_iread_all) F(File_iread_at)
F(File_iread_at_all) F(File_iread_shared) F(File_iwrite) F(File_iwrite_all) F(File_iwrite_at)
F(File_iwrite_at_all) F(File_iwrite_shared) F(File_open) F(File_preallocate) F(File_read)
F(File_read_all) F(File_read_all_begin) F(File_read_all_end) F(File_read_at) F(File_read_at_all)
F(File_read_at_all_begin) F(File_read_at_all_end) F(File_read_ordered) F(File_read_ordered_begin)
F(File_read_ordered_end) F(File_read_shared) F(File_seek) F(File_seek_shared) F(File_set_atomicity)
F(File_set_errhandler) F(File_set_info) F(File_set_size) F(File_set_view) F(File_sync) F(File_write)
F(File_write_all) F(File_write_all_begin) F(File_write_all_end) F(File_write_at)
F(File_write_at_all) F(File_write_at_all_begin) F(File_write_at_all_end) F(File_write_ordered)
F(File_write_ordered_begin) F(File_write_ordered_end) F(File_write_shared) F(Finalized) F(Free_mem)
F(Gather) F(Gatherv) F(Get) F(Get_accumulate) F(Get_address) F(Get_count) F(Get_elements)
F(Get_elements_x) F(Get_library_version) F(Get_processor_name) F(Get_version) F(Graph_create)
F(Graph_get) F(Graph_map) F(Graph_neighbors) F(Graph_neighbors_count) F(Graphdims_get)
F(Grequest_complete) F(Grequest_start) F(Group_c2f) F(Group_compare) F(Group_difference)
F(Group_excl) F(Group_f2c) F(Group_free) F(Group_incl) F(Group_intersection) F(Group_range_excl)
F(Group_range_incl) F(Group_rank) F(Group_size) F(Group_translate_ranks) F(Group_union)
F(Iallgather) F(Iallgatherv) F(Iallreduce) F(Ialltoall) F(Ialltoallv) F(Ialltoallw) F(Ibarrier)
F(Ibcast) F(Ibsend) F(Iexscan) F(Igather) F(Igatherv) F(Improbe) F(Imrecv) F(Ineighbor_allgather)
F(Ineighbor_allgatherv) F(Ineighbor_alltoall) F(Ineighbor_alltoallv) F(Ineighbor_alltoallw)
F(Info_c2f) F(Info_create) F(Info_delete) F(Info_dup) F(Info_f2c) F(Info_free) F(Info_get)
F(Info_get_nkeys) F(Info_get_nthkey) F(Info_get_valuelen) F(Info_set) F(Init) F(Initialized)
F(Intercomm_create) F(Intercomm_merge) F(Iprobe) F(Ireduce) F(Ireduce_scatter)
F(Ireduce_scatter_block) F(Irsend) F(Iscan) F(Iscatter) F(Iscatterv) F(Issend) F(Lookup_name)
F(Message_c2f) F(Message_f2c) F(Mprobe) F(Mrecv) F(Neighbor_allgather) F(Neighbor_allgatherv)
F(Neighbor_alltoall) F(Neighbor_alltoallv) F(Neighbor_alltoallw) F(Op_c2f) F(Op_commutative)
F(Op_create) F(Op_f2c) F(Op_free) F(Open_port) F(Pack) F(Pack_external) F(Pack_external_size)
F(Pack_size) F(Probe) F(Publish_name) F(Put) F(Query_thread) F(Raccumulate) F(Recv) F(Recv_init)
F(Reduce) F(Reduce_local) F(Reduce_scatter_block) F(Register_datarep) F(Request_c2f) F(Request_f2c)
F(Request_free) F(Request_get_status) F(Rget) F(Rget_accumulate) F(Rput) F(Rsend) F(Rsend_init)
F(Scan) F(Scatter) F(Scatterv) F(Send) F(Send_init) F(Sendrecv_replace) F(Ssend) F(Ssend_init)
F(Start) F(Startall) F(Status_c2f) F(Status_f2c) F(Status_set_cancelled) F(Status_set_elements)
F(Status_set_elements_x) F(Test) F(Test_cancelled) F(Testall) F(Testany) F(Testsome) F(Topo_test)
F(Type_c2f) F(Type_commit) F(Type_contiguous) F(Type_create_darray) F(Type_create_f90_complex)
F(Type_create_f90_integer) F(Type_create_f90_real) F(Type_create_hindexed)
F(Type_create_hindexed_block) F(Type_create_hvector) F(Type_create_indexed_block)
F(Type_create_keyval) F(Type_create_resized) F(Type_create_struct) F(Type_create_subarray)
F(Type_delete_attr) F(Type_dup) F(Type_f2c) F(Type_free) F(Type_free_keyval) F(Type_get_attr)
F(Type_get_contents) F(Type_get_envelope) F(Type_get_extent) F(Type_get_extent_x) F(Type_get_name)
F(Type_get_true_extent) F(Type_get_true_extent_x) F(Type_indexed) F(Type_match_size)
F(Type_set_attr) F(Type_set_name) F(Type_size) F(Type_size_x) F(Type_struct) F(Type_vector)
F(Unpack) F(Unpack_external) F(Unpublish_name) F(Waitall) F(Waitany) F(Waitsome) F(Win_allocate)
F(Win_allocate_shared) F(Win_attach) F(Win_c2f) F(Win_call_errhandler) F(Win_complete) F(Win_create)
F(Win_create_dynamic) F(Win_create_errhandler) F(Win_create_keyval) F(Win_delete_attr) F(Win_detach)
F(Win_f2c) F(Win_fence) F(Win_flush) F(Win_flush_all) F(Win_flush_local) F(Win_flush_local_all)
F(Win_free) F(Win_free_keyval) F(Win_get_attr) F(Win_get_errhandler) F(Win_get_group)
F(Win_get_info) F(Win_get_name) F(Win_lock) F(Win_lock_all) F(Win_post) F(Win_set_attr)
F(Win_set_errhandler) F(Win_set_info) F(Win_set_name) F(Win_shared_query) F(Win_start) F(Win_sync)
F(Win_test) F(Win_unlock) F(Win_unlock_all) F(Win_wait) F(Wtick) F(Wtime)

X(Query_cuda_support) X(Query_hip_support) X(Query_rocm_support) X(Query_ze_support)

C(2DOUBLE_PRECISION) C(2INT) C(2INTEGER) C(2REAL) C(AINT) C(ANY_SOURCE) C(ANY_TAG) C(APPNUM)
C(ARGVS_NULL) C(ARGV_NULL) C(BAND) C(BOR) C(BOTTOM) C(BSEND_OVERHEAD) C(BXOR) C(CART) C(CHAR)
C(CHARACTER) C(COMBINER_CONTIGUOUS) C(COMBINER_DARRAY) C(COMBINER_DUP) C(COMBINER_F90_COMPLEX)
C(COMBINER_F90_INTEGER) C(COMBINER_F90_REAL) C(COMBINER_HINDEXED) C(COMBINER_HINDEXED_BLOCK)
C(COMBINER_HVECTOR) C(COMBINER_INDEXED) C(COMBINER_INDEXED_BLOCK) C(COMBINER_NAMED)
C(COMBINER_RESIZED) C(COMBINER_STRUCT) C(COMBINER_SUBARRAY) C(COMBINER_VECTOR) C(COMM_DUP_FN)
C(COMM_NULL) C(COMM_NULL_COPY_FN) C(COMM_NULL_DELETE_FN) C(COMM_SELF) C(COMM_TYPE_SHARED) C(COMPLEX)
C(COMPLEX16) C(COMPLEX32) C(COMPLEX8) C(CONGRUENT) C(CONVERSION_FN_NULL) C(COUNT) C(CXX_BOOL)
C(CXX_DOUBLE_COMPLEX) C(CXX_FLOAT_COMPLEX) C(CXX_LONG_DOUBLE_COMPLEX) C(C_BOOL) C(C_FLOAT_COMPLEX)
C(C_LONG_DOUBLE_COMPLEX) C(DATATYPE_NULL) C(DISPLACEMENT_CURRENT) C(DISTRIBUTE_BLOCK)
C(DISTRIBUTE_CYCLIC) C(DISTRIBUTE_DFLT_DARG) C(DISTRIBUTE_NONE) C(DIST_GRAPH) C(DOUBLE_COMPLEX)
C(DOUBLE_INT) C(DOUBLE_PRECISION) C(DUP_FN) C(ERRCODES_IGNORE) C(ERRHANDLER_NULL)
C(ERRORS_ARE_FATAL) C(ERRORS_RETURN) C(ERR_ACCESS) C(ERR_AMODE) C(ERR_ARG) C(ERR_ASSERT)
C(ERR_BAD_FILE) C(ERR_BASE) C(ERR_BUFFER) C(ERR_COMM) C(ERR_CONVERSION) C(ERR_COUNT) C(ERR_DIMS)
C(ERR_DISP) C(ERR_DUP_DATAREP) C(ERR_FILE) C(ERR_FILE_EXISTS) C(ERR_FILE_IN_USE) C(ERR_GROUP)
C(ERR_INFO) C(ERR_INFO_KEY) C(ERR_INFO_NOKEY) C(ERR_INFO_VALUE) C(ERR_INTERN) C(ERR_IN_STATUS)
C(ERR_IO) C(ERR_KEYVAL) C(ERR_LASTCODE) C(ERR_LOCKTYPE) C(ERR_NAME) C(ERR_NOT_SAME) C(ERR_NO_MEM)
C(ERR_NO_SPACE) C(ERR_NO_SUCH_FILE) C(ERR_OP) C(ERR_OTHER) C(ERR_PENDING) C(ERR_PORT) C(ERR_QUOTA)
C(ERR_RANK) C(ERR_READ_ONLY) C(ERR_REQUEST) C(ERR_RMA_ATTACH) C(ERR_RMA_CONFLICT) C(ERR_RMA_FLAVOR)
C(ERR_RMA_RANGE) C(ERR_RMA_SHARED) C(ERR_RMA_SYNC) C(ERR_ROOT) C(ERR_SERVICE) C(ERR_SIZE)
C(ERR_SPAWN) C(ERR_TAG) C(ERR_TOPOLOGY) C(ERR_TRUNCATE) C(ERR_TYPE) C(ERR_UNKNOWN)
C(ERR_UNSUPPORTED_DATAREP) C(ERR_UNSUPPORTED_OPERATION) C(ERR_WIN) C(FILE_NULL) C(FLOAT_INT)
C(F_STATUSES_IGNORE) C(F_STATUS_IGNORE) C(GRAPH) C(GROUP_EMPTY) C(GROUP_NULL) C(HOST) C(IDENT)
C(INFO_ENV) C(INFO_NULL) C(INT) C(INTEGER) C(INTEGER1) C(INTEGER2) C(INTEGER4) C(INTEGER8)
C(IN_PLACE) C(IO) C(KEYVAL_INVALID) C(LAND) C(LASTUSEDCODE) C(LOCK_EXCLUSIVE) C(LOCK_SHARED)
C(LOGICAL) C(LONG) C(LONG_DOUBLE) C(LONG_DOUBLE_INT) C(LONG_INT) C(LONG_LONG) C(LONG_LONG_INT)
C(LOR) C(LXOR) C(MAXLOC) C(MESSAGE_NO_PROC) C(MESSAGE_NULL) C(MINLOC) C(MODE_APPEND) C(MODE_CREATE)
C(MODE_DELETE_ON_CLOSE) C(MODE_EXCL) C(MODE_NOCHECK) C(MODE_NOPRECEDE) C(MODE_NOPUT) C(MODE_NOSTORE)
C(MODE_NOSUCCEED) C(MODE_RDONLY) C(MODE_RDWR) C(MODE_SEQUENTIAL) C(MODE_UNIQUE_OPEN) C(MODE_WRONLY)
C(NO_OP) C(NULL_COPY_FN) C(NULL_DELETE_FN) C(OFFSET) C(OP_NULL) C(ORDER_C) C(ORDER_FORTRAN)
C(PACKED) C(PROC_NULL) C(REAL) C(REAL16) C(REAL4) C(REAL8) C(REPLACE) C(REQUEST_NULL) C(ROOT)
C(SEEK_CUR) C(SEEK_END) C(SEEK_SET) C(SHORT) C(SHORT_INT) C(SIGNED_CHAR) C(SIMILAR)
C(STATUSES_IGNORE) C(STATUS_IGNORE) C(TAG_UB) C(THREAD_FUNNELED) C(THREAD_MULTIPLE)
C(THREAD_SERIALIZED) C(THREAD_SINGLE) C(TYPECLASS_COMPLEX) C(TYPECLASS_INTEGER) C(TYPECLASS_REAL)
C(TYPE_DUP_FN) C(TYPE_NULL_COPY_FN) C(TYPE_NULL_DELETE_FN) C(UNDEFINED) C(UNEQUAL) C(UNIVERSE_SIZE)
C(UNSIGNED) C(UNSIGNED_CHAR) C(UNSIGNED_LONG) C(UNSIGNED_LONG_LONG) C(UNSIGNED_SHORT) C(UNWEIGHTED)
C(WCHAR) C(WEIGHTS_EMPTY) C(WIN_BASE) C(WIN_CREATE_FLAVOR) C(WIN_DISP_UNIT) C(WIN_DUP_FN)
C(WIN_FLAVOR_ALLOCATE) C(WIN_FLAVOR_CREATE) C(WIN_FLAVOR_DYNAMIC) C(WIN_FLAVOR_SHARED) C(WIN_MODEL)
C(WIN_NULL) C(WIN_NULL_COPY_FN) C(WIN_NULL_DELETE_FN) C(WIN_SEPARATE) C(WIN_SIZE) C(WIN_UNIFIED)
C(WTIME_IS_GLOBAL)
    /* clang-format on */
