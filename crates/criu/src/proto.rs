//! Protocol Buffers without a schema: enough to edit a few fields of CRIU's messages and keep the others as they are.

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Number(u64),
    Fixed64([u8; 8]),
    Bytes(Vec<u8>),
    Fixed32([u8; 4]),
}

/// A message's fields, in wire order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Message(Vec<(u32, Value)>);

impl Message {
    pub fn decode(mut input: &[u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !input.is_empty() {
            let key = take_varint(&mut input)?;
            let value = match key & 7 {
                0 => Value::Number(take_varint(&mut input)?),
                1 => Value::Fixed64(input.split_off(..8)?.try_into().ok()?),
                2 => {
                    let length = usize::try_from(take_varint(&mut input)?).ok()?;
                    Value::Bytes(input.split_off(..length)?.to_vec())
                }
                5 => Value::Fixed32(input.split_off(..4)?.try_into().ok()?),
                _ => return None,
            };
            fields.push((u32::try_from(key >> 3).ok()?, value));
        }
        Some(Self(fields))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut output = Vec::new();
        for (field, value) in &self.0 {
            let (wire_type, number, bytes): (u64, _, &[u8]) = match value {
                Value::Number(number) => (0, Some(*number), &[]),
                Value::Fixed64(bytes) => (1, None, bytes),
                Value::Bytes(bytes) => (2, Some(bytes.len() as u64), bytes),
                Value::Fixed32(bytes) => (5, None, bytes),
            };
            put_varint(&mut output, u64::from(*field) << 3 | wire_type);
            if let Some(number) = number {
                put_varint(&mut output, number);
            }
            output.extend_from_slice(bytes);
        }
        output
    }

    /// The values of a repeated integer field.
    pub fn numbers(&self, field: u32) -> impl Iterator<Item = u64> {
        self.0.iter().filter_map(move |entry| match entry {
            (found, Value::Number(number)) if *found == field => Some(*number),
            _ => None,
        })
    }

    /// An integer field, or 0 if it is absent.
    pub fn number(&self, field: u32) -> u64 {
        self.numbers(field).last().unwrap_or(0)
    }

    /// The values of a repeated string field.
    pub fn all_bytes(&self, field: u32) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter_map(move |entry| match entry {
            (found, Value::Bytes(bytes)) if *found == field => Some(bytes.as_slice()),
            _ => None,
        })
    }

    /// A string field, empty if it is absent.
    pub fn bytes(&self, field: u32) -> &[u8] {
        self.all_bytes(field).next().unwrap_or_default()
    }

    /// A nested message, empty if it is absent or malformed.
    pub fn nested(&self, field: u32) -> Self {
        Self::decode(self.bytes(field)).unwrap_or_default()
    }

    /// Lets `change` edit each message of a field, in order.
    pub fn edit_nested(&mut self, field: u32, mut change: impl FnMut(&mut Self)) {
        for (_, value) in self.0.iter_mut().filter(|(found, _)| *found == field) {
            if let Value::Bytes(bytes) = value
                && let Some(mut nested) = Self::decode(bytes)
            {
                change(&mut nested);
                *bytes = nested.encode();
            }
        }
    }

    /// Sets all values of a repeated integer field.
    pub fn set_numbers(&mut self, field: u32, numbers: &[u64]) {
        self.remove(field);
        self.0.extend(numbers.iter().map(|number| (field, Value::Number(*number))));
    }

    pub fn remove(&mut self, field: u32) {
        self.0.retain(|(found, _)| *found != field);
    }

    pub fn set(&mut self, field: u32, number: u64) -> &mut Self {
        self.remove(field);
        self.0.push((field, Value::Number(number)));
        self
    }

    pub fn set_bytes(&mut self, field: u32, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.remove(field);
        self.push_bytes(field, bytes)
    }

    /// Adds one value to a repeated string field.
    pub fn push_bytes(&mut self, field: u32, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.0.push((field, Value::Bytes(bytes.into())));
        self
    }
}

fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn put_varint(output: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        output.push(number as u8 | 0x80);
        number >>= 7;
    }
    output.push(number as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &[u8] = b"\x08\x96\x01\x12\x02hi\x1d\x01\x02\x03\x04\x21\x01\x02\x03\x04\x05\x06\x07\x08";

    #[test]
    fn fields_survive_a_round_trip() {
        let mut message = Message::decode(SAMPLE).unwrap();
        assert_eq!((message.number(1), message.bytes(2)), (150, &b"hi"[..]));
        assert_eq!(message.encode(), SAMPLE);
        message.set(1, u64::MAX);
        assert_eq!(Message::decode(&message.encode()).unwrap().numbers(1).collect::<Vec<_>>(), [u64::MAX]);
    }

    #[test]
    fn a_cut_inside_a_field_is_refused() {
        for length in 0..SAMPLE.len() {
            assert_eq!(Message::decode(&SAMPLE[..length]).is_some(), [0, 3, 7, 12].contains(&length), "{length}");
        }
    }
}
