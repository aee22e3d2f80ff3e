//! Parallel loops whose results do not depend on the number of threads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

/// Locks a mutex. A panic elsewhere is already being reported, so poison adds nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts `0..len` into ranges of `size`; the last may be shorter.
pub fn spans(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Maps the spans of `0..len` and combines them along a fixed tree, so floats round alike on
/// any thread count. An empty range maps one empty span.
pub fn reduce_spans<T: Send>(
    len: usize,
    size: usize,
    map: &(impl Fn(Range<usize>) -> Result<T> + Sync),
    combine: &(impl Fn(T, T) -> T + Sync),
) -> Result<T> {
    fn subtree<T: Send>(
        range: Range<usize>,
        size: usize,
        map: &(impl Fn(Range<usize>) -> Result<T> + Sync),
        combine: &(impl Fn(T, T) -> T + Sync),
    ) -> Result<T> {
        if range.len() <= size {
            return map(range);
        }
        let middle = range.start + range.len().div_ceil(size) / 2 * size;
        let (left, right) = rayon::join(
            || subtree(range.start..middle, size, map, combine),
            || subtree(middle..range.end, size, map, combine),
        );
        Ok(combine(left?, right?))
    }
    subtree(0..len, size, map, combine)
}

/// Like [`pipeline`], for items that are large and whose work is itself parallel.
pub fn waves<T: Send>(
    count: usize,
    produce: impl Fn(usize) -> Result<T> + Sync,
    mut consume: impl FnMut(usize, T),
) -> Result<()> {
    use rayon::prelude::*;
    for wave in spans(count, rayon::current_num_threads().min(8)) {
        let items = wave.clone().into_par_iter().map(&produce).collect::<Result<Vec<_>>>()?;
        wave.zip(items).for_each(|(index, item)| consume(index, item));
    }
    Ok(())
}

/// Maps `0..count` on `workers` threads, for work that mostly waits. Each thread keeps a state of
/// its own. Nothing is started after the first error.
pub fn in_flight<S: Default, R: Send>(
    count: usize,
    workers: usize,
    work: impl Fn(&mut S, usize) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (waiting, done) = (Mutex::new(0..count), Mutex::new(BTreeMap::new()));
    let next = || lock(&waiting).next();
    std::thread::scope(|scope| {
        for _ in 0..workers.min(count) {
            scope.spawn(|| {
                let mut state = S::default();
                while let Some(index) = next() {
                    let result = work(&mut state, index).inspect_err(|_| *lock(&waiting) = 0..0);
                    lock(&done).insert(index, result);
                }
            });
        }
    });
    std::mem::take(&mut *lock(&done)).into_values().collect()
}

struct Queue<T> {
    started: usize,
    consumed: usize,
    ready: BTreeMap<usize, T>,
    error: Option<Error>,
}

/// Runs `produce` on every index in parallel and `consume` on the results in index order,
/// holding only a few results per thread.
///
/// Whichever worker finds the next result ready consumes it, so no core idles on a serial stage.
pub fn pipeline<T: Send>(
    count: usize,
    produce: impl Fn(usize) -> Result<T> + Sync,
    consume: impl FnMut(usize, T) -> Result<()> + Send,
) -> Result<()> {
    let workers = rayon::current_num_threads().min(count);
    let window = 4 * workers;
    let queue = Mutex::new(Queue { started: 0, consumed: 0, ready: BTreeMap::new(), error: None });
    let moved = Condvar::new();
    let consume = Mutex::new(consume);

    let work = || -> Result<()> {
        let mut state = lock(&queue);
        while state.error.is_none() {
            let next = state.consumed;
            if let Some(item) = state.ready.remove(&next) {
                drop(state);
                lock(&consume)(next, item)?;
                state = lock(&queue);
                state.consumed += 1;
                moved.notify_all();
            } else if state.started == count {
                break;
            } else if state.started < state.consumed + window {
                let index = state.started;
                state.started += 1;
                drop(state);
                let item = produce(index)?;
                state = lock(&queue);
                state.ready.insert(index, item);
            } else {
                state = moved.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        Ok(())
    };
    let stop = |error: Error| {
        lock(&queue).error.get_or_insert(error);
        moved.notify_all();
    };
    // Plain threads, because a rayon worker that waits here could starve a nested parallel loop.
    std::thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => stop(error),
                Err(panic) => {
                    stop(Error::environment("a worker thread panicked"));
                    std::panic::resume_unwind(panic);
                }
            });
        }
    });
    lock(&queue).error.take().map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pipeline_consumes_everything_in_order() {
        let mut seen = Vec::new();
        let slow_square = |i: usize| {
            std::thread::sleep(std::time::Duration::from_micros((i % 7 * 50) as u64));
            Ok(i * i)
        };
        pipeline(200, slow_square, |_, square| {
            seen.push(square);
            Ok(())
        })
        .unwrap();
        assert_eq!(seen, (0..200).map(|i| i * i).collect::<Vec<_>>());
    }

    #[test]
    fn pipeline_stops_at_an_error() {
        let produce = |i| if i == 3 { Err(Error::input("three")) } else { Ok(i) };
        let result = pipeline(1000, produce, |i, _| {
            assert!(i < 3);
            Ok(())
        });
        assert_eq!(result.unwrap_err().message, "three");
    }

    #[test]
    fn reduce_spans_covers_each_index_once_in_order() {
        for len in [0, 1, 9, 10, 11, 95] {
            let list = |span: Range<usize>| Ok(span.collect::<Vec<_>>());
            let all = reduce_spans(len, 10, &list, &|a, b| [a, b].concat()).unwrap();
            assert_eq!(all, (0..len).collect::<Vec<_>>());
        }
    }
}
