//! Where a process is, and what it holds there.
//!
//! ```text
//! running ⇄ paused → suspended    ⇄ resumed → paused
//!                  → snapshotting ⇄ suspended
//!                  → locked       → resumed
//! ```
//!
//! A transition only moves what is held, and cannot fail halfway. The work between two transitions is done in place, so
//! neither an error nor a panic can open the gate or free the only copy of a buffer.

/// `D` is what a drained process holds: the closed gate, its contexts, GPUs and peers. `A` is what it holds once it has
/// begun to leave the GPU: its host copies, and what has become of its contexts.
#[derive(Debug, Default, PartialEq)]
pub enum State<D, A> {
    #[default]
    Running,
    Paused(D),
    /// Off the GPU, or anywhere on the way there or back.
    Suspended(D, A),
    /// The same for a snapshot, whose taker holds its GPU memory.
    Snapshotting(D, A),
    /// The same for `cuda-checkpoint`.
    Locked(D, A),
    /// Back on the GPU. It has not run, so its host copies are still right.
    Resumed(D, A),
    /// The driver has lost its contexts.
    Failed(D, A),
}

/// The variant of a [`State`] that is away from the GPU.
pub type Variant<D, A> = fn(D, A) -> State<D, A>;

/// Each transition returns whether the state allows it, and otherwise changes nothing.
impl<D, A> State<D, A> {
    fn change<T>(&mut self, step: impl FnOnce(Self) -> Result<(Self, T), Self>) -> Option<T> {
        let given;
        (*self, given) = step(std::mem::take(self)).map_or_else(|same| (same, None), |(next, it)| (next, Some(it)));
        given
    }

    fn go(&mut self, step: impl FnOnce(Self) -> Result<Self, Self>) -> bool {
        self.change(|state| step(state).map(|next| (next, ()))).is_some()
    }

    pub fn pause(&mut self, drained: D) -> bool {
        self.go(|state| if let Self::Running = state { Ok(Self::Paused(drained)) } else { Err(state) })
    }

    /// Begins to leave the GPU.
    pub fn leave(&mut self, to: Variant<D, A>, away: A) -> bool {
        self.go(|state| if let Self::Paused(drained) = state { Ok(to(drained, away)) } else { Err(state) })
    }

    /// The process has its memory back from a snapshot's taker, or a resume is being undone.
    pub fn suspend(&mut self) -> bool {
        self.go(|state| match state {
            Self::Snapshotting(drained, away) | Self::Resumed(drained, away) => Ok(Self::Suspended(drained, away)),
            other => Err(other),
        })
    }

    /// A snapshot's taker has the host copies.
    pub fn lend(&mut self) -> bool {
        self.go(|state| match state {
            Self::Suspended(drained, away) => Ok(Self::Snapshotting(drained, away)),
            other => Err(other),
        })
    }

    /// Everything is back on the GPU.
    pub fn resume(&mut self) -> bool {
        self.go(|state| match state {
            Self::Suspended(drained, away) | Self::Locked(drained, away) => Ok(Self::Resumed(drained, away)),
            other => Err(other),
        })
    }

    /// A step towards a lock has failed and could not be undone, so it waits for a resume.
    pub fn abandon_lock(&mut self) -> bool {
        self.go(
            |state| {
                if let Self::Locked(drained, away) = state { Ok(Self::Suspended(drained, away)) } else { Err(state) }
            },
        )
    }

    pub fn fail(&mut self) -> bool {
        self.go(|state| match state {
            Self::Suspended(drained, away) | Self::Locked(drained, away) => Ok(Self::Failed(drained, away)),
            other => Err(other),
        })
    }

    /// Gives up the host copies, which is safe only once all is back.
    pub fn settle(&mut self) -> Option<A> {
        self.change(|state| {
            if let Self::Resumed(drained, away) = state { Ok((Self::Paused(drained), away)) } else { Err(state) }
        })
    }

    /// Gives up the gate, for the caller to open.
    pub fn unpause(&mut self) -> Option<D> {
        self.change(|state| if let Self::Paused(drained) = state { Ok((Self::Running, drained)) } else { Err(state) })
    }

    /// What it holds while it is not running.
    pub fn held(&mut self) -> Option<(&mut D, Option<&mut A>)> {
        match self {
            Self::Running => None,
            Self::Paused(drained) => Some((drained, None)),
            Self::Suspended(drained, away)
            | Self::Snapshotting(drained, away)
            | Self::Locked(drained, away)
            | Self::Resumed(drained, away)
            | Self::Failed(drained, away) => Some((drained, Some(away))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::State::{self, *};

    type Test = State<char, char>;
    type Step = fn(&mut Test) -> bool;

    fn every_state() -> [Test; 7] {
        let away = [Suspended, Snapshotting, Locked, Resumed, Failed].map(|variant| variant('d', 'a'));
        let [a, b, c, d, e] = away;
        [Running, Paused('d'), a, b, c, d, e]
    }

    #[track_caller]
    fn allows_only(step: Step, moves: &[(Test, Test)]) {
        for (mut state, before) in every_state().into_iter().zip(every_state()) {
            let expected = moves.iter().find(|(from, _)| *from == before).map(|(_, to)| to);
            assert_eq!(
                (step(&mut state), &state),
                (expected.is_some(), expected.unwrap_or(&before)),
                "from {before:?}"
            );
        }
    }

    #[test]
    fn each_transition_starts_only_from_its_states_and_keeps_what_is_held() {
        let of = |variant: super::Variant<char, char>| variant('d', 'a');
        allows_only(|it| it.pause('d'), &[(Running, Paused('d'))]);
        allows_only(|it| it.leave(Locked, 'a'), &[(Paused('d'), of(Locked))]);
        allows_only(Test::suspend, &[(of(Snapshotting), of(Suspended)), (of(Resumed), of(Suspended))]);
        allows_only(Test::resume, &[(of(Suspended), of(Resumed)), (of(Locked), of(Resumed))]);
        allows_only(Test::lend, &[(of(Suspended), of(Snapshotting))]);
        allows_only(Test::abandon_lock, &[(of(Locked), of(Suspended))]);
        allows_only(Test::fail, &[(of(Suspended), of(Failed)), (of(Locked), of(Failed))]);
    }

    #[test]
    fn the_host_copies_go_only_after_a_resume_and_the_gate_only_after_them() {
        allows_only(|it| it.settle() == Some('a'), &[(Resumed('d', 'a'), Paused('d'))]);
        allows_only(|it| it.unpause() == Some('d'), &[(Paused('d'), Running)]);
    }

    #[test]
    fn work_that_panics_loses_nothing() {
        let mut state: Test = Suspended('d', 'a');
        let work = std::panic::AssertUnwindSafe(|| {
            *state.held().unwrap().1.unwrap() = 'b';
            panic!("halfway");
        });
        assert!(std::panic::catch_unwind(work).is_err());
        assert_eq!(state, Suspended('d', 'b'));
    }
}
