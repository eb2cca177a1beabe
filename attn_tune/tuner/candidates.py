"""The configs that a search may try on one workload: builds times run-time knobs, which are too many to list."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from attn_tune.kernels.families import families_for
from attn_tune.kernels.family import Build, Tiling
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape, Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace

MORE_QUERIES = (1, 4, 16, 64, 256)


@lru_cache(maxsize=256)
def _legal_builds(
    family: type[Tiling], spec: Spec, device: Device, knobs: tuple[tuple[str, tuple[int, ...]], ...]
) -> list[Build]:
    """Found once for all the workloads of a spec."""
    return list(family.builds(spec, device, SearchSpace(family.family, dict(knobs))))


def _suited(legal: list[Build], shape: Shape) -> list[Build]:
    """A family whose tiles are all too tall for the shape races with its shortest."""
    for times in MORE_QUERIES:
        taller = shape._replace(queries=times * shape.queries, max_q_len=times * (shape.max_q_len or 1))
        if suited := [build for build in legal if build.tiling.suits(taller)]:
            return suited
    return legal


class Candidates:
    """The legal configs that suit the workload."""

    def __init__(self, workload: Workload, device: Device, spaces: Mapping[str, SearchSpace]) -> None:
        shape = workload.shape._replace(max_q_len=int(workload.q_lens.max()))
        self.spaces = spaces
        self.settings: dict[Config, list[dict[str, int]]] = {}  # of each build: values of the run-time knobs
        self.builds: dict[str, list[Config]] = {}  # of each family
        for family in families_for(workload.spec, device):
            if (space := spaces.get(family.family)) and (
                suited := _suited(_legal_builds(family, workload.spec, device, tuple(space.knobs.items())), shape)
            ):
                self.settings.update((build.config, build.settings) for build in suited)
                self.builds[family.family] = [build.config for build in suited]

    def __len__(self) -> int:
        return sum(map(len, self.settings.values()))

    def __iter__(self) -> Iterator[Config]:
        return (config for build in self.settings for config in self.variants(build))

    def __contains__(self, config: Config) -> bool:
        return config.run_time_knobs in self.settings.get(config.build, ())

    def variants(self, build: Config) -> Iterator[Config]:
        return (Config.of(build.family, build.knobs | setting) for setting in self.settings[build])

    def nearest(self, config: Config) -> Config:
        """Among those of its family."""
        if config in self:
            return config
        return min(self.variants(min(self.builds[config.family], key=config.build.distance)), key=config.distance)
