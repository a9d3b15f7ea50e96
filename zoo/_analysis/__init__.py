"""What a step costs, found by compiling it."""

from zoo._analysis.explanation import abstract_state, explain, kernels_of
from zoo._analysis.gpu import gpu_devices
from zoo._analysis.infer.splits import infer_splits
from zoo._analysis.planning import plan
from zoo._analysis.render import annotation_code, savings_of
from zoo._analysis.report import StepReport
from zoo._analysis.tpu import tpu_devices
