//! Declares C structs, and tests their layout against the system's headers.

/// Declares `#[repr(C)]` structs and a test that compares them with `header`. Use it once a module.
///
/// `field = "path.in.c": type` names a field that C calls otherwise, such as a union's member.
/// `Default` gives all zeros, so every field must allow that.
#[macro_export]
macro_rules! c_structs {
    (
        header $($header:literal),+;
        $($(#[$meta:meta])* struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident $(= $path:literal)?: $type:ty),* $(,)?
        })*
    ) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and aggregates of them.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[test]
        fn layouts_match_the_header() {
            $crate::layout::check(&[$($header),+], &[$((
                stringify!($name),
                size_of::<$name>(),
                &[$((
                    [$($path,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                )),*],
            )),*]);
        }
    };
}

/// A struct's name and size, with each field's name, offset and size.
type Layout<'a> = (&'a str, usize, &'a [(&'a str, usize, usize)]);

/// Has the C compiler assert every size and offset. Only tests call this.
pub fn check(headers: &[&str], layouts: &[Layout<'_>]) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    // Later releases add fields to these, and tell the library how much the caller knows.
    const GROW_AT_THE_END: [&str; 2] = ["ibv_port_attr", "ibv_qp_ex"];
    // Last fields that Debian 12 lacks.
    const NEWER: [&str; 1] = ["wr_flush"];
    const GROWS_AT_THE_START: &str = "verbs_context";

    let mut claims = Vec::new();
    for &(name, size, fields) in layouts {
        let (newer, fields): (Vec<_>, Vec<_>) =
            fields.iter().partition(|(field, ..)| NEWER.contains(field));
        let size = size - newer.iter().map(|(.., size): &&(_, _, usize)| size).sum::<usize>();
        let grows = GROW_AT_THE_END.contains(&name) || name == GROWS_AT_THE_START;
        claims.push(format!("sizeof(struct {name}) {} {size}", if grows { ">=" } else { "==" }));
        for (field, offset, field_size) in fields {
            let shift = match name {
                GROWS_AT_THE_START => format!(" + sizeof(struct {name}) - {size}"),
                _ => String::new(),
            };
            claims.push(format!("offsetof(struct {name}, {field}) == {offset}{shift}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {field_size}"));
        }
    }
    let mut source = String::from("#include <stddef.h>\n");
    source.extend(headers.iter().map(|header| format!("#include <{header}>\n")));
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("cc runs");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "a layout differs from {headers:?}");
}
