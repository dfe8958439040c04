#include "collectives.hpp"

#include "error.hpp"

#include <c10/util/hash.h>

#include <numeric>

namespace rondo::pytorch {

using c10d::OpType;

namespace {

void expect(const Operation &operation, const char *what, const Tensor &tensor, const Tensor &like,
            int64_t count) {
    if (tensor.scalar_type() != like.scalar_type() || tensor.numel() != count) {
        fail(RONDO_ERROR_ARGUMENT, operation.name, ": ", what, " has ", tensor.numel(),
             " elements of ", tensor.scalar_type(), ", but must have ", count, " of ",
             like.scalar_type());
    }
}

void expect_pairs(const Operation &operation, size_t output_count, size_t input_count) {
    if (output_count != input_count) {
        fail(RONDO_ERROR_ARGUMENT, operation.name, ": there are ", input_count, " inputs, but ",
             output_count, " outputs");
    }
}

bool are_even(at::TensorList tensors) {
    return std::all_of(tensors.begin(), tensors.end(),
                       [&](const Tensor &each) { return each.numel() == tensors[0].numel(); });
}

Tensor new_rows(Operation &operation, at::TensorList blocks) {
    return operation.new_scratch(blocks[0], {std::ssize(blocks), blocks[0].numel()});
}

// One tensor with the values of all the blocks.
Tensor packed(Operation &operation, at::TensorList blocks) {
    Tensor whole = new_rows(operation, blocks);
    for (int64_t row = 0; row < std::ssize(blocks); row++) {
        operation.copy_before(whole[row], blocks[row]);
    }
    return whole;
}

// One tensor whose values will end up in the blocks.
Tensor unpacked(Operation &operation, at::TensorList blocks) {
    Tensor whole = new_rows(operation, blocks);
    for (int64_t row = 0; row < std::ssize(blocks); row++) {
        operation.copy_after(blocks[row], whole[row]);
    }
    return whole;
}

} // namespace

int Collectives::checked_rank(const char *name, int64_t rank) const {
    if (rank < 0 || rank >= size_) {
        fail(RONDO_ERROR_ARGUMENT, name, ": there is no rank ", rank, " among ", size_);
    }
    return static_cast<int>(rank);
}

void Collectives::check_list(const Operation &operation, List tensors, const Tensor &like,
                             bool is_even) const {
    if (std::ssize(tensors) != size_) {
        fail(RONDO_ERROR_ARGUMENT, operation.name, ": a list has ", tensors.size(),
             " tensors, but there are ", size_, " ranks");
    }
    for (const Tensor &tensor : tensors) {
        expect(operation, "a tensor of a list", tensor, like, (is_even ? like : tensor).numel());
    }
}

// ---- Reductions ----

// `result` is null on a rank that gets none.
void Collectives::add_reduction(Operation &operation, Kind kind, const Tensor &input,
                                const Tensor *result, const Op &op, int root) const {
    const int64_t count = (result ? *result : input).numel();
    Tensor source;
    Tensor target;
    if (!is_library_type(input.scalar_type())) {
        source = operation.copy_of(input, input.is_complex() ? at::kComplexFloat : at::kFloat);
        target = result ? operation.new_scratch(source, {count}) : source;
        if (result) {
            operation.copy_after(*result, target);
        }
    } else if (!result) {
        source = target = operation.source(input);
    } else if (result->is_same(input)) {
        source = target = operation.target(input, true);
    } else {
        target = operation.target(*result);
        const int64_t offset = kind == Kind::REDUCE_SCATTER ? -rank_ * count : 0;
        source = operation.source_beside(input, target, offset);
    }
    operation.set_operator(operation.add(kind, source, target, count, root), op,
                           source.scalar_type());
}

Operation Collectives::all_reduce(List tensors, const Op &op) const {
    Operation operation("all_reduce", OpType::ALLREDUCE, tensors, tensors);
    for (const Tensor &tensor : tensors) {
        add_reduction(operation, Kind::ALL_REDUCE, tensor, &tensor, op);
    }
    return operation;
}

Operation Collectives::reduce(const Tensor &tensor, const Op &op, int64_t root) const {
    Operation operation("reduce", OpType::REDUCE, tensor, tensor);
    add_reduction(operation, Kind::REDUCE, tensor, root == rank_ ? &tensor : nullptr, op,
                  checked_rank(operation.name, root));
    return operation;
}

Operation Collectives::reduce_scatter(List outputs, List inputs, const Op &op) const {
    Operation operation("reduce_scatter", OpType::_REDUCE_SCATTER_BASE, inputs, outputs);
    expect_pairs(operation, outputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); i++) {
        expect(operation, "the input", inputs[i], outputs[i], size_ * outputs[i].numel());
        add_reduction(operation, Kind::REDUCE_SCATTER, inputs[i], &outputs[i], op);
    }
    return operation;
}

Operation Collectives::reduce_scatter_list(const Tensor &output, List blocks, const Op &op) const {
    Operation operation("reduce_scatter", OpType::REDUCE_SCATTER, blocks, output);
    check_list(operation, blocks, output, false);
    expect(operation, "this rank's input", blocks[rank_], output, output.numel());
    if (are_even(blocks)) {
        add_reduction(operation, Kind::REDUCE_SCATTER, packed(operation, blocks), &output, op);
        return operation;
    }
    for (int root = 0; root < size_; root++) {
        const bool is_overwritten = root > rank_ && overlap(blocks[root], output);
        const Tensor block = is_overwritten ? operation.copy_of(blocks[root]) : blocks[root];
        add_reduction(operation, Kind::REDUCE, block, root == rank_ ? &output : nullptr, op, root);
    }
    return operation;
}

// The first stage tells every rank how many entries the others have, and the second brings them.
Operation Collectives::all_reduce_sparse(const Tensor &tensor, const Op &op) const {
    Operation operation("all_reduce", OpType::_ALLREDUCE_SPARSE, tensor, tensor);
    if (op.op_ != Op::SUM) {
        fail(RONDO_ERROR_ARGUMENT, "all_reduce: a sparse tensor takes only SUM");
    }
    const Tensor layouts = operation.new_scratch(tensor, {size_, 2}, at::kLong);
    const Tensor own_layout = layouts[rank_];
    const auto own = std::make_shared<Tensor>();
    operation.steps_before.emplace_back([tensor, own, own_layout] {
        *own = tensor.coalesce();
        const auto shape = c10::get_hash(tensor.sizes().vec(), tensor.sparse_dim());
        own_layout.copy_(at::tensor({own->_nnz(), static_cast<int64_t>(shape)}));
    });
    operation.add(Kind::ALL_GATHER, own_layout, layouts, own_layout.numel());
    operation.next_stage = [collectives = *this, own, layouts](Operation &next) {
        collectives.add_sparse_sum(next, *own, layouts.cpu());
    };
    return operation;
}

// `layouts` has each rank's count of entries, and a hash of its shape.
void Collectives::add_sparse_sum(Operation &operation, const Tensor &own,
                                 const Tensor &layouts) const {
    const auto layout_of = layouts.accessor<int64_t, 2>();
    std::vector<int64_t> counts;
    for (int peer = 0; peer < size_; peer++) {
        if (layout_of[peer][1] != layout_of[rank_][1]) {
            fail(RONDO_ERROR_MISMATCH, "all_reduce: the sparse tensor of rank ", peer,
                 " does not have this rank's shape, ", own.sizes(), " with ", own.sparse_dim(),
                 " sparse dimensions");
        }
        counts.push_back(layout_of[peer][0]);
    }
    const auto gather_rows = [&](const Tensor &rows) {
        std::vector<int64_t> shape = rows.sizes().vec();
        shape[0] = std::accumulate(counts.begin(), counts.end(), int64_t{0});
        Tensor all = operation.new_scratch(rows, shape);
        const Tensor source = operation.scratch.emplace_back(operation.source(rows));
        add_exchange(operation, all.split_with_sizes(counts), Tensors(size_, source));
        return all;
    };
    const Tensor indices = gather_rows(own._indices().t());
    const Tensor values = gather_rows(own._values());
    operation.steps_after.emplace_back([tensor = operation.results[0], indices, values] {
        const Tensor all =
            at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), tensor.options());
        tensor.copy_(all.coalesce());
    });
}

// ---- Collectives that only move data ----

Operation Collectives::broadcast(const Tensor &tensor, int64_t root) const {
    Operation operation("broadcast", OpType::BROADCAST, tensor, tensor);
    const Tensor plain = root == rank_ ? operation.source(tensor) : operation.target(tensor);
    operation.add(Kind::BROADCAST, plain, plain, plain.numel(), checked_rank(operation.name, root));
    return operation;
}

Operation Collectives::all_gather(List outputs, List inputs) const {
    Operation operation("all_gather", OpType::_ALLGATHER_BASE, inputs, outputs);
    expect_pairs(operation, outputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); i++) {
        const int64_t count = inputs[i].numel();
        expect(operation, "the output", outputs[i], inputs[i], size_ * count);
        const Tensor target = operation.target(outputs[i]);
        const Tensor source = operation.source_beside(inputs[i], target, rank_ * count);
        operation.add(Kind::ALL_GATHER, source, target, count);
    }
    return operation;
}

Operation Collectives::all_gather_lists(const std::vector<Tensors> &output_lists,
                                        List inputs) const {
    Tensors results;
    for (const Tensors &outputs : output_lists) {
        results.insert(results.end(), outputs.begin(), outputs.end());
    }
    Operation operation("all_gather", OpType::ALLGATHER, inputs, results);
    expect_pairs(operation, output_lists.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); i++) {
        const Tensors &outputs = output_lists[i];
        const int64_t count = inputs[i].numel();
        check_list(operation, outputs, inputs[i], false);
        expect(operation, "this rank's output", outputs[rank_], inputs[i], count);
        const Tensor source = operation.source(inputs[i]);
        if (are_even(outputs)) {
            operation.add(Kind::ALL_GATHER, source, unpacked(operation, outputs), count);
        } else {
            add_exchange(operation, outputs, Tensors(size_, source));
        }
    }
    return operation;
}

Operation Collectives::gather(const Tensor &output, const Tensor &block, int64_t root) const {
    const bool is_root = root == rank_;
    Operation operation("gather", OpType::GATHER, block, is_root ? List(output) : List());
    const int64_t count = block.numel();
    if (is_root) {
        expect(operation, "the output", output, block, size_ * count);
    }
    const Tensor target = is_root ? operation.target(output) : operation.source(block);
    const Tensor source = is_root ? operation.source_beside(block, target, rank_ * count) : target;
    operation.add(Kind::GATHER, source, target, count, checked_rank(operation.name, root));
    return operation;
}

Operation Collectives::gather_list(List outputs, const Tensor &block, int64_t root) const {
    Operation operation("gather", OpType::GATHER, block, outputs);
    const Tensor source = operation.source(block);
    if (root == rank_) {
        check_list(operation, outputs, block, true);
    }
    const Tensor target = root == rank_ ? unpacked(operation, outputs) : source;
    operation.add(Kind::GATHER, source, target, block.numel(), checked_rank(operation.name, root));
    return operation;
}

Operation Collectives::scatter(const Tensor &output, List blocks, int64_t root) const {
    Operation operation("scatter", OpType::SCATTER, blocks, output);
    const Tensor target = operation.target(output);
    if (root == rank_) {
        check_list(operation, blocks, output, true);
    }
    const Tensor source = root == rank_ ? packed(operation, blocks) : target;
    operation.add(Kind::SCATTER, source, target, output.numel(),
                  checked_rank(operation.name, root));
    return operation;
}

// The library copies a send whose memory one of the receives overwrites.
void Collectives::add_exchange(Operation &operation, List outputs, List inputs) const {
    for (int peer = 0; peer < size_; peer++) {
        operation.send(inputs[peer], peer);
        operation.recv(outputs[peer], peer);
    }
}

Tensors Collectives::split(const Tensor &tensor, at::IntArrayRef given, const char *what) const {
    const int64_t length = tensor.dim() > 0 ? tensor.size(0) : 0;
    const std::vector<int64_t> rows =
        given.empty() ? std::vector<int64_t>(size_, length / size_) : given.vec();
    if (tensor.dim() == 0 || std::ssize(rows) != size_ ||
        std::accumulate(rows.begin(), rows.end(), int64_t{0}) != length ||
        *std::min_element(rows.begin(), rows.end()) < 0) {
        fail(RONDO_ERROR_ARGUMENT, "all_to_all: the ", what, " has ", length,
             " rows, which do not split as ", at::IntArrayRef(rows), " among ", size_, " ranks");
    }
    return tensor.split_with_sizes(rows);
}

// Even blocks go as sends and receives too, since another rank may have been given its splits.
Operation Collectives::all_to_all(const Tensor &output, const Tensor &input,
                                  at::IntArrayRef output_rows, at::IntArrayRef input_rows) const {
    Operation operation("all_to_all", OpType::ALLTOALL_BASE, input, output);
    expect(operation, "the output", output, input, output.numel());
    const Tensor source =
        overlap(input, output) ? operation.copy_of(input) : operation.source(input);
    const Tensors sent = split(source, input_rows, "input");
    const Tensors received = split(operation.target(output), output_rows, "output");
    expect(operation, "this rank's block of the output", received[rank_], input,
           sent[rank_].numel());
    add_exchange(operation, received, sent);
    return operation;
}

Operation Collectives::all_to_all_lists(List outputs, List inputs) const {
    Operation operation("all_to_all", OpType::ALLTOALL, inputs, outputs);
    const Tensor like = inputs.empty() ? Tensor() : inputs[0];
    check_list(operation, inputs, like, false);
    check_list(operation, outputs, like, false);
    Tensors sources;
    for (const Tensor &block : inputs) {
        const auto overwrites = [&](const Tensor &output) { return overlap(block, output); };
        const bool is_overwritten = std::any_of(outputs.begin(), outputs.end(), overwrites);
        sources.push_back(is_overwritten ? operation.copy_of(block) : block);
    }
    add_exchange(operation, outputs, sources);
    return operation;
}

Operation Collectives::barrier() const {
    Operation operation("barrier", OpType::BARRIER, {}, {});
    operation.calls.push_back({Kind::BARRIER});
    return operation;
}

} // namespace rondo::pytorch
