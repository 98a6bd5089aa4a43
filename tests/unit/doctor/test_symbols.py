"""Who is blamed for an undefined symbol."""

import pytest

RUNTIME = [
    # https://github.com/deepseek-ai/DeepEP/issues/211
    "_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv",
    "_ZSt28__throw_bad_array_new_lengthv",
    "_ZNKSt10filesystem7__cxx114path9root_pathEv",
    "_ZNKRSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE3strEv",
    "_ZTVNSt7__cxx1119basic_ostringstreamIcSt11char_traitsIcESaIcEEE",
    "_ZTTNSt7__cxx1118basic_stringstreamIcSt11char_traitsIcESaIcEEE",
    "_ZTISt12bad_weak_ptr",
    "_ZThn16_NSdD1Ev",
    "_ZNSs4_Rep20_S_empty_rep_storageE",
    "_ZTVN10__cxxabiv120__si_class_type_infoE",
    "_ZN9__gnu_cxx27__verbose_terminate_handlerEv",
    "_ZdlPvmSt11align_val_t",
    "_ZTIDF16_",
    "__cxa_call_terminate",
    "__gxx_personality_v0",
    "anything, version GLIBCXX_3.4.30",
    "anything, version CXXABI_1.3.15",
    "std::__throw_bad_array_new_length()",
    "std::basic_ostream<char, std::char_traits<char> >& std::operator<< <char>(std::ostream&, char)",
    "vtable for __cxxabiv1::__class_type_info",
    "typeinfo for unsigned long",
    "operator delete(void*, unsigned long)",
]
FRAMEWORK = [
    "_ZN6paddle6Tensor8set_nameERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "_ZNK3phi11DenseTensor4dataISt7complexIfEEEPKT_v",
    "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs",
    "_ZTVN5torch8autograd4NodeE",
    "_ZNKSt4hashIN3c106DeviceEEclES1_",
    "paddle::Tensor::set_name(std::string const&)",
    "std::vector<int, std::allocator<int> > phi::vectorize<int>(common::DDim const&)",
    "std::hash<c10::Device>::operator()(c10::Device) const",
]
UNKNOWN = [
    "ibv_reg_dmabuf_mr",
    "_ZN6google8protobuf7Message9ParseFromERKSs",
    "_ZN7deep_ep6Buffer4syncERKN2at6TensorE",
    "_Z6launchRN3phi11DenseTensorESt6vectorIiSaIiEE",
    "_ZN6stdlib3runEv",
    "_ZNSt6vectorIN5mylib4ItemESaIS1_EE5clearEv",
    "launch(std::string const&)",
    "_Z",
]


@pytest.mark.parametrize(
    ("symbol", "blamed"),
    [
        *((symbol, "C++ runtime") for symbol in RUNTIME),
        *((symbol, "Paddle") for symbol in FRAMEWORK),
        *((symbol, "not known") for symbol in UNKNOWN),
        ("__cxa_thread_atexit_impl", "glibc"),
        ("pthread_create, version GLIBC_2.34", "glibc"),
    ],
)
def test_a_symbols_own_namespace_is_blamed(explain, symbol, blamed):
    meaning = explain(f"ImportError: /lib/paddle/a.so: undefined symbol: {symbol}").meaning
    assert [words for words in ("C++ runtime", "glibc", "Paddle", "not known") if words in meaning] == [blamed]


@pytest.mark.parametrize(
    "message",
    [
        "/opt/conda/lib/libstdc++.so.6: version `CXXABI_1.3.15' not found (required by a.so)",
        "a.so: symbol _ZdlPvm version CXXABI_1.3.9 not defined in file libstdc++.so.6 with link time reference",
    ],
)
def test_a_missing_version_of_the_runtime(explain, message):
    assert "C++ runtime" in explain(f"ImportError: {message}").meaning
