"""The indices, seeds and restart counts of a runner's sub-envs. They outlive a restart of the runner too."""

from collections.abc import Sequence

from msgspec.structs import replace

from asyncrl.config import Config, Runners
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.context import Identity
from asyncrl.envs.spaces import SlotMap
from asyncrl.seeding import Stream, derive_seed


class EnvIdentities:
    def __init__(self, identities: Sequence[Identity], seed: int, earlier_shares: Sequence[int] = ()) -> None:
        """`earlier_shares` are the numbers of sub-envs of the runners before this one."""
        self.members = list(identities)
        self._seed, self._earlier_shares = seed, earlier_shares
        self.setup: dict[str, EnvCall] = {}
        """What is done to each new instance, such as setting a curriculum's level."""

    @classmethod
    def split(cls, num_envs: int, num_workers: int, seed: int) -> list["EnvIdentities"]:
        """Share `num_envs` sub-envs out among runners, as evenly as possible."""
        shares, first = list[EnvIdentities](), 0
        for worker in range(num_workers):
            size = num_envs // num_workers + (worker < num_envs % num_workers)
            runner = Identity(worker_index=worker + 1, num_workers=num_workers)
            identities = [replace(runner, vector_index=i, env_index=first + i) for i in range(size)]
            shares.append(cls(identities, seed, [len(share) for share in shares]))
            first += size
        return shares

    @classmethod
    def for_training(cls, config: Config, seed: int) -> list["EnvIdentities"]:
        shares = cls.split(config.runners.num_envs, config.runners.num_env_runners, seed)
        # Separate tasks would interleave their steps by timing.
        return [cls.join(shares)] if config.deterministic else shares

    @classmethod
    def for_evaluation(cls, num_envs: int, training: Runners, seed: int) -> "EnvIdentities":
        first = training.num_envs
        base = Identity(in_evaluation=True)
        identities = [replace(base, vector_index=i, env_index=first + i) for i in range(num_envs)]
        shares = cls.split(first, training.num_env_runners, seed)
        return cls(identities, seed, [len(share) for share in shares])

    @classmethod
    def join(cls, shares: Sequence["EnvIdentities"]) -> "EnvIdentities":
        return cls([identity for share in shares for identity in share.members], shares[0]._seed)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Identity:
        """The identity of the current instance at `index`, with a seed of its own."""
        return replace(self.members[index], seed=self.seed_for(Stream.ENV, index))

    def slots(self, slot_map: SlotMap) -> range:
        """The run's numbers for this runner's slots. As many VectorEnvs are built as fit, or else one."""
        first = sum(map(slot_map.count_reserved, self._earlier_shares))
        return range(first, first + slot_map.count_slots(slot_map.count_instances(len(self))))

    def seed_for(self, stream: Stream, index: int = 0) -> int:
        """A seed that differs between sub-envs, and changes with every restart."""
        identity = self.members[index]
        return derive_seed(self._seed, stream, identity.env_index, identity.restarts)

    def renew(self, index: int) -> None:
        """Count a restart at `index`, which gives the next instance a new seed."""
        self.members[index] = replace(self.members[index], restarts=self.members[index].restarts + 1)

    def catch_up(self, restarts: Sequence[int]) -> None:
        """Adopt the restart counts of a copy of this that a remote runner has."""
        self.members = [replace(i, restarts=n) for i, n in zip(self.members, restarts, strict=True)]

    def renew_all(self, *, after_failure: bool = True) -> None:
        """Count a restart of every sub-env, for a runner that starts again."""
        members = (replace(identity, recreated_worker=after_failure) for identity in self.members)
        self.members = [replace(identity, restarts=identity.restarts + 1) for identity in members]
