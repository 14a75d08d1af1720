//! Replaces `#[test]` in the suites that run on `test_support::harness`.

use proc_macro::TokenStream;
use quote::quote;
use syn::{ItemFn, parse_macro_input};

/// Registers the function with the harness.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let function = parse_macro_input!(function as ItemFn);
    let mut paths = function.attrs.iter().map(|attribute| attribute.path());
    if let Some(path) = paths.find(|path| path.is_ident("ignore") || path.is_ident("should_panic"))
    {
        let message = "this harness lacks the attribute. Use `skip_unless` or `catch_unwind`";
        return syn::Error::new_spanned(path, message).into_compile_error().into();
    }
    let name = &function.sig.ident;
    quote! {
        #function
        test_support::harness::submit! {
            test_support::harness::Test {
                path: concat!(module_path!(), "::", stringify!(#name)),
                run: #name,
            }
        }
    }
    .into()
}
