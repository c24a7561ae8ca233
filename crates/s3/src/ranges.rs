//! Sets of bytes in files.

use std::collections::BTreeMap;
use std::ops::Range;

use gpunap_store::Part;
use serde::{Deserialize, Serialize};

/// For each file, ranges in rising order that do not touch. No file has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(BTreeMap<String, Vec<Range<u64>>>);

impl Ranges {
    /// What these parts use.
    pub fn used(parts: &[Part]) -> Self {
        parts.iter().flat_map(|part| part.used.iter().map(|range| (&*part.name, range.clone()))).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|(_, range)| range.end - range.start).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.0.iter().flat_map(|(file, ranges)| ranges.iter().map(|range| (file.as_str(), range.clone())))
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn of(&self, file: &str) -> &[Range<u64>] {
        self.0.get(file).map_or(&[], Vec::as_slice)
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|file, _| keeps(file));
    }

    /// What it has of one range of a file.
    pub fn within(&self, file: &str, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        let (all, Range { start, end }) = (self.of(file), bounds);
        let later = &all[all.partition_point(|range| range.end <= start)..];
        later.iter().take_while(move |it| it.start < end).map(move |it| it.start.max(start)..it.end.min(end))
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    pub fn minus(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for (file, range) in self.iter() {
            let mut start = range.start;
            for cut in other.within(file, range.clone()).chain(std::iter::once(range.end..range.end)) {
                left.push((file, start..cut.start));
                start = cut.end;
            }
        }
        left.into_iter().collect()
    }

    pub fn common(&self, other: &Self) -> Self {
        self.iter().flat_map(|(file, range)| other.within(file, range).map(move |range| (file, range))).collect()
    }
}

impl<'a> FromIterator<(&'a str, Range<u64>)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (&'a str, Range<u64>)>>(ranges: I) -> Self {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        let filled = ranges.into_iter().filter(|(_, range)| !range.is_empty());
        filled.for_each(|(file, range)| files.entry(file).or_default().push(range));
        for ranges in files.values_mut() {
            ranges.sort_by_key(|range| range.start);
            ranges.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
        }
        Self(files.into_iter().map(|(file, ranges)| (file.into(), ranges)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes whose bits are set: four in one file, and three in another.
    fn set(bits: u64) -> Ranges {
        (0..7).filter(|bit| bits >> bit & 1 == 1).map(|bit| (if bit < 4 { "a" } else { "b" }, bit..bit + 1)).collect()
    }

    #[test]
    fn the_operations_are_those_of_sets() {
        for (a, b) in (0..128).flat_map(|a| (0..128).map(move |b| (a, b))) {
            let (x, y) = (set(a), set(b));
            assert_eq!([x.plus(&y), x.minus(&y), x.common(&y)], [a | b, a & !b, a & b].map(set));
            assert_eq!(x.bytes(), u64::from(a.count_ones()));
        }
    }
}
