"""A Triton kernel for the linear assignment problem, so that matching on a GPU needs no host synchronization."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def solve_assignments(costs: Tensor, present: Tensor) -> Tensor:
    """Return each query's target index, or -1, [L, B, Q] for finite `costs` [L, B, Q, T] and `present` [B, T]."""
    layer_count, image_count, query_count, target_count = costs.shape
    solution = torch.empty(costs.shape[:3], dtype=torch.long, device=costs.device)
    _solve_assignment[layer_count, image_count](
        costs.mT.float().contiguous(),
        present.int().contiguous(),
        solution,
        query_count,
        target_count,
        column_count=triton.next_power_of_2(max(query_count, target_count)),
        num_warps=1,
    )
    return solution


@triton.jit
def _solve_assignment(costs, present, solution, query_count, target_count: tl.constexpr, column_count: tl.constexpr):  # type: ignore[no-untyped-def]
    """Jonker and Volgenant's shortest augmenting paths. Rows are targets, and columns are queries."""
    image = tl.program_id(1)
    problem = tl.program_id(0) * tl.num_programs(1) + image
    columns = tl.arange(0, column_count)
    is_query = columns < query_count
    padding_cost = 1e3  # above any real cost, so that a padding column takes only surplus targets
    first_row = costs + problem * target_count * query_count + columns
    potentials = tl.zeros([column_count], tl.float32)
    assigned_rows = tl.full([column_count], -1, tl.int32)
    for row in range(target_count):
        if tl.load(present + image * target_count + row) != 0:
            distances = tl.load(first_row + row * query_count, is_query, padding_cost) - potentials
            predecessors = tl.full([column_count], -1, tl.int32)
            visited = columns < 0
            column = tl.argmin(distances, 0)
            distance = tl.min(distances, 0)
            owner = tl.sum(tl.where(columns == column, assigned_rows, 0), 0)
            while owner >= 0:  # Dijkstra's search for the nearest free column
                visited = visited | (columns == column)
                reduced = tl.load(first_row + owner * query_count, is_query, padding_cost) - potentials
                candidates = distance + reduced - tl.sum(tl.where(columns == column, reduced, 0.0), 0)
                is_shorter = (candidates < distances) & ~visited
                distances = tl.where(is_shorter, candidates, distances)
                predecessors = tl.where(is_shorter, column, predecessors)
                frontier = tl.where(visited, float("inf"), distances)
                column = tl.argmin(frontier, 0)
                distance = tl.min(frontier, 0)
                owner = tl.sum(tl.where(columns == column, assigned_rows, 0), 0)
            potentials = tl.where(visited, potentials + distances - distance, potentials)
            while column >= 0:  # each column of the path takes its predecessor's row, and the first takes `row`
                previous = tl.sum(tl.where(columns == column, predecessors, 0), 0)
                previous_row = tl.sum(tl.where(columns == previous, assigned_rows, 0), 0)
                assigned_rows = tl.where(columns == column, tl.where(previous >= 0, previous_row, row), assigned_rows)
                column = previous
    tl.store(solution + problem * query_count + columns, assigned_rows.to(tl.int64), is_query)
