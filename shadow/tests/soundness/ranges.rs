//! Sets of bytes.

use std::ops::Range;

use crate::case::CHUNK;

/// Sorted ranges that neither touch nor are empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first byte of this set that `other` lacks.
    pub fn first_outside(&self, other: &Self) -> Option<u64> {
        self.0.iter().find_map(|range| match other.0.get(other.0.partition_point(|it| it.end <= range.start)) {
            Some(cover) if cover.start <= range.start => (cover.end < range.end).then_some(cover.end),
            _ => Some(range.start),
        })
    }

    /// How many chunks the set touches.
    pub fn chunks(&self) -> u64 {
        let chunks: Self = self.0.iter().map(|it| it.start / CHUNK as u64..it.end.div_ceil(CHUNK as u64)).collect();
        chunks.0.iter().map(|range| range.end - range.start).sum()
    }
}

#[test]
fn one_missing_byte_is_found() {
    let written: Ranges = [70_000..70_004, 10..20, 20..30].into_iter().collect();
    let outside = |cover: [Range<u64>; 2]| written.first_outside(&cover.into_iter().collect());
    assert_eq!(outside([10..25, 25..70_004]), None);
    assert_eq!(outside([11..30, 70_000..70_004]), Some(10));
    assert_eq!(outside([10..25, 26..70_004]), Some(25));
    assert_eq!(outside([10..30, 70_000..70_003]), Some(70_003));
    assert_eq!(outside([0..5, 10..30]), Some(70_000));
    assert_eq!(written.chunks(), 2);
}
