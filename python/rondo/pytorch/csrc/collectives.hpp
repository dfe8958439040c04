// The operation for each collective of torch.distributed.
#pragma once

#include "operation.hpp"

namespace rondo::pytorch {

class Collectives {
  public:
    explicit Collectives(const Group &group) : rank_(group.rank), size_(group.size()) {
    }

    using List = at::TensorList;
    using Op = c10d::ReduceOp;

    Operation all_reduce(List tensors, const Op &op) const;
    Operation all_reduce_sparse(const Tensor &tensor, const Op &op) const;
    Operation reduce(const Tensor &tensor, const Op &op, int64_t root) const;
    Operation reduce_scatter(List outputs, List inputs, const Op &op) const;
    Operation reduce_scatter_list(const Tensor &output, List blocks, const Op &op) const;

    Operation broadcast(const Tensor &tensor, int64_t root) const;
    Operation all_gather(List outputs, List inputs) const;
    Operation all_gather_lists(const std::vector<Tensors> &output_lists, List inputs) const;
    Operation gather(const Tensor &output, const Tensor &block, int64_t root) const;
    Operation gather_list(List outputs, const Tensor &block, int64_t root) const;
    Operation scatter(const Tensor &output, List blocks, int64_t root) const;
    Operation all_to_all(const Tensor &output, const Tensor &input, at::IntArrayRef output_rows,
                         at::IntArrayRef input_rows) const;
    Operation all_to_all_lists(List outputs, List inputs) const;
    Operation barrier() const;

    int checked_rank(const char *name, int64_t rank) const;

  private:
    void add_reduction(Operation &operation, Kind kind, const Tensor &input, const Tensor *result,
                       const Op &op, int root = 0) const;
    void add_exchange(Operation &operation, List outputs, List inputs) const;
    void add_sparse_sum(Operation &operation, const Tensor &own, const Tensor &layouts) const;
    Tensors split(const Tensor &tensor, at::IntArrayRef given, const char *what) const;
    void check_list(const Operation &operation, List tensors, const Tensor &like,
                    bool is_even) const;

    const int rank_;
    const int size_;
};

} // namespace rondo::pytorch
