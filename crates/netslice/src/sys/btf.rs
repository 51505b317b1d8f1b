//! Finds kernel functions (kfuncs) in the kernel's type information (`Documentation/bpf/btf.rst`).
//! A BPF program calls one by the ID of its type.

use zerocopy::FromBytes;

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;
const KIND_FUNC: u32 = 12;

/// `struct btf_header`. The offsets count from its end.
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: u16,
    _version_and_flags: u16,
    len: u32,
    types_offset: u32,
    types_len: u32,
    strings_offset: u32,
}

/// The IDs of the functions with these names, as far as the kernel has them.
pub fn kernel_functions<const N: usize>(names: [&str; N]) -> [Option<u32>; N] {
    let btf = std::fs::read(KERNEL_TYPES).unwrap_or_default();
    names.map(|name| function_id(&btf, name))
}

fn function_id(btf: &[u8], name: &str) -> Option<u32> {
    let (header, _) = Header::read_from_prefix(btf).ok().filter(|(it, _)| it.magic == MAGIC)?;
    let body = btf.get(header.len as usize..)?;
    let strings = body.get(header.strings_offset as usize..)?;
    let mut types = body.get(header.types_offset as usize..)?.get(..header.types_len as usize)?;
    // The types are numbered in their order. Zero is `void`, which is not listed.
    for id in 1.. {
        let ([name_offset, info, _], rest) = <[u32; 3]>::read_from_prefix(types).ok()?;
        let kind = info >> 24 & 0x1f;
        if kind == KIND_FUNC {
            let after_name = strings.get(name_offset as usize..)?.strip_prefix(name.as_bytes());
            if after_name.is_some_and(|rest| rest.starts_with(&[0])) {
                return Some(id);
            }
        }
        types = rest.get(trailing_bytes(kind, info as usize & 0xffff)?..)?;
    }
    None
}

/// How many bytes follow the `struct btf_type` of a type with this many members.
fn trailing_bytes(kind: u32, members: usize) -> Option<usize> {
    Some(match kind {
        // PTR, FWD, TYPEDEF, VOLATILE, CONST, RESTRICT, FUNC, FLOAT and TYPE_TAG.
        2 | 7..=12 | 16 | 18 => 0,
        // INT, VAR and DECL_TAG.
        1 | 14 | 17 => 4,
        // ARRAY.
        3 => 12,
        // ENUM and FUNC_PROTO.
        6 | 13 => 8 * members,
        // STRUCT, UNION, DATASEC and ENUM64.
        4 | 5 | 15 | 19 => 12 * members,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    #[test]
    fn a_function_is_found_by_its_whole_name_and_a_cut_file_gives_nothing() {
        let structure = [1, 4 << 24 | 1, 4, 0, 0, 0];
        let functions = [1, KIND_FUNC << 24, 0, 6, KIND_FUNC << 24, 0];
        let header = [u32::from(MAGIC), 24, 0, 48, 48, 10];
        let btf = [[header, structure, functions].as_bytes(), b"\0tags\0tag\0"].concat();
        assert_eq!(
            ["tags", "tag", "ta"].map(|name| function_id(&btf, name)),
            [Some(2), Some(3), None]
        );
        assert!((0..btf.len()).all(|len| function_id(&btf[..len], "tag").is_none()));
    }
}
