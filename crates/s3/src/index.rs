//! Which objects hold a snapshot's bytes. Objects never change, and no name is used twice.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use bytes::Bytes;
use gpunap_os::threads::in_parallel;
use gpunap_store::{Error, Part, Result};
use serde::{Deserialize, Serialize};

use crate::bucket::{Bucket, Condition, LARGEST, Status};
use crate::errors::{damage, failed};
use crate::ranges::Ranges;
use crate::seal::OVERHEAD;

/// The folder of objects and indexes.
pub const DATA: &str = "data";
/// The folder of empty objects by which readers name the damaged ones.
pub const DAMAGED: &str = "damaged";
/// The most content in an object.
pub const OBJECT: u64 = 8 << 20;
/// A snapshot's own files below this size share objects.
const SMALL: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The manifest first.
    pub parts: Vec<Part>,
    pub objects: Vec<Object>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    /// Its content is these ranges of these files, one after the other.
    pub spans: Vec<(String, Range<u64>)>,
    /// The content's BLAKE3, unless it is of shared files. By that, a later snapshot's own files find it.
    pub hash: Option<String>,
}

impl Object {
    pub fn length(&self) -> usize {
        self.spans.iter().map(|(_, range)| (range.end - range.start) as usize).sum()
    }

    pub fn has_any(&self, wanted: &Ranges) -> bool {
        self.spans.iter().any(|(file, range)| wanted.within(file, range.clone()).next().is_some())
    }
}

/// What these objects hold.
pub fn spans<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Ranges {
    objects.into_iter().flat_map(|object| &object.spans).map(|(file, range)| (file.as_str(), range.clone())).collect()
}

/// Those of the objects that hold any of `wanted`, each once.
pub fn holding<'a>(objects: impl IntoIterator<Item = &'a Object>, wanted: &Ranges) -> Vec<&'a Object> {
    let mut seen = HashSet::new();
    objects.into_iter().filter(|it| it.has_any(wanted) && seen.insert((&it.name, &it.spans))).collect()
}

/// Cuts what is `wanted` of the parts into objects without names, and says of each whether it is of shared files.
pub fn cut(parts: &[Part], wanted: &Ranges) -> Vec<(Object, bool)> {
    let (mut objects, mut room) = (Vec::<(Object, bool)>::new(), 0);
    for (number, part) in parts.iter().enumerate() {
        // The manifest is fetched without the rest, and a large file is cut alike in every snapshot.
        let is_alone = number == 0 || part.is_shared || part.size >= SMALL;
        room *= u64::from(!is_alone);
        for mut range in wanted.of(&part.name).iter().cloned() {
            while !range.is_empty() {
                if room == 0 {
                    objects.push((Object::default(), part.is_shared));
                    room = OBJECT;
                }
                let (end, last) = (range.end.min(range.start + room), objects.len() - 1);
                objects[last].0.spans.push((part.name.clone(), range.start..end));
                (room, range.start) = (room - (end - range.start), end);
            }
        }
        room *= u64::from(!is_alone);
    }
    objects
}

pub fn path(name: &str) -> String {
    format!("{DATA}/{name}")
}

/// Reads an object of at most `most` bytes of content, and hands that to `consume`. One that fails twice is marked.
pub fn read<T>(
    bucket: &Bucket,
    (name, most): (&str, usize),
    buffer: &mut Vec<u8>,
    consume: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<T> {
    let path = path(name);
    for _ in 0..2 {
        if bucket.get(&path, most + OVERHEAD, buffer)?.is_none() {
            return Err(damage(bucket.url(&path), None, "the object is missing").into());
        }
        if let Some(content) = bucket.settings.key.open(&path, buffer) {
            return consume(content);
        }
    }
    // A reader need not be allowed to write.
    let _ = bucket.put(&format!("{DAMAGED}/{name}"), Bytes::new(), Condition::Always);
    Err(damage(bucket.url(&path), None, "the object is not what was written").into())
}

impl Index {
    pub fn read(bucket: &Bucket, name: &str) -> Result<Self> {
        read(bucket, (name, LARGEST), &mut Vec::new(), |text| serde_json::from_slice(text).map_err(failed))
    }

    /// The indexes of these names, without the damaged ones.
    pub fn read_all<'a>(bucket: &Bucket, names: impl Iterator<Item = &'a str>) -> Result<BTreeMap<String, Self>> {
        let read = |name: &str| Ok((name.to_owned(), Self::read(bucket, name)?));
        let all = in_parallel(names.collect(), bucket.settings.connections, read);
        all.into_iter().filter(|outcome| !matches!(outcome, Err(Error::Damaged(_)))).collect()
    }
}

/// The objects that the bucket had at one time.
pub struct Listing {
    pub objects: BTreeMap<String, Status>,
    pub marked: BTreeSet<String>,
}

impl Listing {
    pub fn read(bucket: &Bucket) -> Result<Self> {
        Ok(Self { objects: bucket.list(DATA)?, marked: bucket.list(DAMAGED)?.into_keys().collect() })
    }

    /// Whether an object is there, with its size and no known damage.
    pub fn is_sound(&self, object: &Object) -> bool {
        let size = self.objects.get(&object.name).map(|status| status.size);
        size == Some((object.length() + OVERHEAD) as u64) && !self.marked.contains(&object.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_files_share_objects_and_large_ones_are_cut() {
        let part = |name: &str, size, is_shared| Part { name: name.into(), size, used: vec![0..3, 5..size], is_shared };
        let parts =
            [part("manifest", 10, false), part("a", 10, false), part("b", 10, false), part("pack", OBJECT + 9, true)];
        let objects = cut(&parts, &Ranges::used(&parts));
        let lengths: Vec<_> = objects.iter().map(|(object, is_shared)| (object.length() as u64, *is_shared)).collect();
        assert_eq!(lengths, [(8, false), (16, false), (OBJECT, true), (7, true)]);
        assert_eq!(spans(objects.iter().map(|(object, _)| object)), Ranges::used(&parts));
    }
}
