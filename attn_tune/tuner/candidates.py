"""The configs that a search may try on one workload: builds times run-time knobs, which are too many to list."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from attn_tune.kernels.families import families_for
from attn_tune.kernels.family import Tiling
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Workload
from attn_tune.space.config import RUN_TIME_KNOBS, Config
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace

Settings = list[dict[str, int]]  # values of the run-time knobs


@lru_cache(maxsize=256)
def _legal_builds(
    family: type[Tiling], spec: Spec, device: Device, knobs: tuple[tuple[str, tuple[int, ...]], ...]
) -> list[tuple[Config, Tiling, Settings]]:
    """Found once for all the workloads of a spec."""
    space = SearchSpace(family.family, dict(knobs))
    settings, builds = list(space.points(list(RUN_TIME_KNOBS))), []
    for point in space.points([name for name in space.knobs if name not in RUN_TIME_KNOBS]):
        if (tiling := family(spec, device, **point)).fits:
            allowed = set(filter(tiling.allows, space.knobs["partitions"]))
            if own := [setting for setting in settings if setting["partitions"] in allowed]:
                builds.append((Config.of(family.family, point), tiling, own))
    return builds


class Candidates:
    """The legal configs that suit the workload. If none of a family's do, all of its legal ones."""

    def __init__(self, workload: Workload, device: Device, spaces: Mapping[str, SearchSpace]) -> None:
        shape = workload.shape._replace(max_q_len=int(workload.q_lens.max()))
        self.spaces = spaces
        self.settings: dict[Config, Settings] = {}  # of each build
        self.builds: dict[str, list[Config]] = {}  # of each family
        for family in families_for(workload.spec, device):
            if space := spaces.get(family.family):
                legal = _legal_builds(family, workload.spec, device, tuple(space.knobs.items()))
                if suited := [entry for entry in legal if entry[1].suits(shape)] or legal:
                    self.settings.update((build, settings) for build, _, settings in suited)
                    self.builds[family.family] = [build for build, _, _ in suited]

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
