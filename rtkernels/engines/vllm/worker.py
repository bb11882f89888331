"""vLLM's GPU worker, which takes the model over as it loads it."""

from typing import Any

from vllm.logger import init_logger
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.worker import gpu_worker

from rtkernels.engines import vllm as plugin
from rtkernels.engines.rehearsal import Rehearsal
from rtkernels.engines.takeover import Report
from rtkernels.engines.vllm import experts, linear, sampler, sparse_mla
from rtkernels.engines.vllm.adoption import Adoption

logger = init_logger("vllm.rtkernels")


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        plugin.install()  # a Ray worker gets this class, but not the switch
        linear.register()
        config, runner = self.vllm_config, self.model_runner
        sparse_mla.register_model(config)
        with experts.taken_over(config):
            super().load_model(**options)
        self.rtkernels_report, self._plan = Report("vLLM"), Rehearsal(self.device)
        self._adoption = Adoption(config, self.rtkernels_report, self._plan)
        with DeviceMemoryProfiler(self.device) as change:
            for model in filter(None, (runner.get_model(), runner.get_draft_model())):
                self._adoption.adopt(model)
        runner.model_memory_usage += change.consumed_memory  # the cache gets what is left
        if runner.sampler is not None:
            self._adopt_sampler(runner.sampler)
        if self.rank == 0:
            logger.info("%s", self.rtkernels_report)
        self._plan.run(logger, "the weights")

    def _adopt_sampler(self, stock: Any) -> None:
        reason = sampler.why_not(stock, self.vllm_config)
        sampler.choose_logprobs(are_ours=reason is None)
        if self.rtkernels_report.add("sampling", reason):
            sampler.take_over(self.model_runner)
            stock.rehearse(self._plan, self.vllm_config)

    def compile_or_warm_up_model(self) -> Any:
        self._adoption.rehearse_rest(self.model_runner)
        self._plan.run(logger, "attention and the rest")
        return super().compile_or_warm_up_model()
