//! Notices that a model has crashed, or that another command has moved its job.

use std::sync::Arc;
use std::time::Duration;

use gpunap_control::{Failure, Kind};
use tokio::time::{Instant, sleep, timeout};

use crate::board::{Board, State};
use crate::metrics;
use crate::probe::{self, Health};

const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// How long a server whose process runs may fail its health probe, after a request has gone wrong.
const TOLERANCE: Duration = Duration::from_secs(5);
/// A job that has run for this long is not in a loop of crashes.
const STABLE: Duration = Duration::from_secs(60);

pub async fn watch(board: Arc<Board>, model: usize) {
    let mut ill_since = None;
    loop {
        let is_alarmed = match ill_since {
            Some(_) => {
                sleep(LOOK_AGAIN / 20).await;
                true
            }
            None => timeout(LOOK_AGAIN, board.alarms[model].notified()).await.is_ok(),
        };
        let (state, version, port, is_doubted) = board.with(|slots| {
            let slot = &slots[model];
            (slot.state, slot.version, slot.target.port, slot.is_doubted)
        });
        let was_ill = ill_since.take();
        if !state.is_settled() {
            continue;
        }
        let look = board.call(move |it| it.ended(model).map_or_else(|| Ok(it.look(model)), Err)).await;
        let mut verdict = match look {
            Ok(Err(lost)) if lost.kind == Kind::Damaged => Err(lost),
            look => look.map(Result::ok),
        };
        let is_awake = verdict.as_ref().is_ok_and(|seen| seen.as_ref().is_none_or(|seen| seen.parked.is_none()));
        if is_awake && state == State::Awake && (is_alarmed || is_doubted) {
            let cause = match probe::health(&board.config.models[model], port).await {
                Health::Well | Health::Slow => None,
                Health::Ill(status) => Some(format!("its health path answers {status}")),
                Health::Unreachable => Some("it does not listen any more".into()),
            };
            ill_since = cause.is_some().then(|| was_ill.unwrap_or_else(Instant::now));
            if let Some((cause, _)) = cause.zip(ill_since).filter(|(_, since)| since.elapsed() > TOLERANCE) {
                verdict = Err(Kind::Failed.because(cause));
            }
        }
        let crash = board.change(model, |slot| match verdict {
            _ if slot.version != version => None,
            Ok(seen) => {
                seen.into_iter().for_each(|seen| slot.believe(seen));
                slot.is_doubted &= ill_since.is_some() || !is_doubted;
                None
            }
            Err(cause) => {
                slot.set(State::Starting);
                Some(cause)
            }
        });
        if let Some(cause) = crash {
            ill_since = None;
            bury(&board, model, &cause).await;
        }
    }
}

/// Clears away what is left of a model that has crashed, and has it started again.
pub async fn bury(board: &Board, model: usize, cause: &Failure) {
    board.note(model, format_args!("{cause}; starting it again"));
    board.metrics.crashes.get_or_create(&metrics::of(board.name(model))).inc();
    stop(board, model, false).await;
    board.change(model, |slot| {
        slot.failures *= u32::from(slot.started.elapsed() < STABLE);
        slot.start_at = Some(Instant::now() + slot.back_off());
        slot.set(State::Stopped);
    });
}

pub async fn stop(board: &Board, model: usize, for_good: bool) {
    let stopped = board.call(move |backend| {
        backend.stop(model, for_good);
        Ok(())
    });
    stopped.await.unwrap_or_else(|failure| board.note(model, failure));
}
