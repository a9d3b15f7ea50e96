"""What moves data between devices: the batch, the ring, the experts' exchange, the pipeline."""

from zoo._parallel.batching import BATCH_AXIS, batched, in_parts, is_mapped
from zoo._parallel.experts import mix_experts
from zoo._parallel.pipeline import microbatch_count, pipelined, stage_count
from zoo._parallel.ring import attend_in_ring
