//! An ONNX file as a tree of protobuf fields, which tests can edit.

/// The numbers of the fields that lead to each kind of message in a model.
const MESSAGES: [&[u64]; 15] = [
    &[7],
    &[8],
    NODE,
    &[7, 1, 5],
    &[7, 1, 5, 5],
    INITIALIZER,
    &[7, 5, 13],
    &[7, 11],
    &[7, 11, 2],
    &[7, 11, 2, 1],
    &[7, 11, 2, 1, 2],
    &[7, 11, 2, 1, 2, 1],
    &[7, 12],
    &[7, 12, 2],
    &[7, 12, 2, 1],
];
pub const NODE: &[u64] = &[7, 1];
pub const INITIALIZER: &[u64] = &[7, 5];

/// Pairs of a field's number and its value.
pub type Message = Vec<(u64, Field)>;

#[derive(Clone, PartialEq)]
pub enum Field {
    Number(u64),
    Float([u8; 4]),
    Bytes(Vec<u8>),
    Message(Message),
}

pub fn text(text: &str) -> Field {
    Field::Bytes(text.into())
}

pub fn decode(mut bytes: &[u8], path: &[u64]) -> Message {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = read_number(&mut bytes);
        let path = [path, &[key >> 3]].concat();
        let len = if key & 7 == 5 { 4 } else { read_number(&mut bytes) };
        let own = if key & 7 == 0 { &[][..] } else { bytes.split_off(..len as usize).unwrap() };
        let field = match key & 7 {
            0 => Field::Number(len),
            5 => Field::Float(own.try_into().unwrap()),
            _ if MESSAGES.contains(&&path[..]) => Field::Message(decode(own, &path)),
            _ => Field::Bytes(own.into()),
        };
        fields.push((key >> 3, field));
    }
    fields
}

pub fn encode(message: &Message) -> Vec<u8> {
    let with_len = |bytes: &[u8]| [number(bytes.len() as u64), bytes.into()].concat();
    let field = |(tag, field): &(u64, Field)| match field {
        Field::Number(value) => [number(tag << 3), number(*value)],
        Field::Float(bytes) => [number(tag << 3 | 5), bytes.into()],
        Field::Bytes(bytes) => [number(tag << 3 | 2), with_len(bytes)],
        Field::Message(inner) => [number(tag << 3 | 2), with_len(&encode(inner))],
    };
    message.iter().flat_map(field).collect::<Vec<_>>().concat()
}

/// Returns the messages that a path of field numbers leads to.
pub fn at<'a>(message: &'a mut Message, path: &[u64]) -> Vec<&'a mut Message> {
    let Some((first, rest)) = path.split_first() else { return vec![message] };
    let inner = message.iter_mut().filter(|(tag, _)| tag == first);
    inner.flat_map(|(_, x)| if let Field::Message(x) = x { at(x, rest) } else { vec![] }).collect()
}

/// Returns the path to a random kind of message.
pub fn any_path(rng: &mut fastrand::Rng) -> &'static [u64] {
    // Nodes and their constants have the most to get wrong.
    MESSAGES[if rng.bool() { rng.usize(2..6) } else { rng.usize(..MESSAGES.len()) }]
}

fn read_number(bytes: &mut &[u8]) -> u64 {
    let len = 1 + bytes.iter().position(|byte| *byte < 128).unwrap();
    bytes
        .split_off(..len)
        .unwrap()
        .iter()
        .rev()
        .fold(0, |sum, byte| sum << 7 | u64::from(byte & 127))
}

fn number(value: u64) -> Vec<u8> {
    match value {
        ..128 => vec![value as u8],
        _ => [vec![value as u8 | 128], number(value >> 7)].concat(),
    }
}
