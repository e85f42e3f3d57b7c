{# One digit of a radix selection. From the top, it finds the one of 256 `bins` that holds what is
   `missing`, takes the higher ones off that, and adds the digit to `found` at `shift`. #}
        workgroupBarrier();
        if thread < 16u {
            var sum = 0u;
            for (var i = 0u; i < 16u; i++) { sum += atomicLoad(&bins[16u * thread + i]); }
            bin_sums[thread] = sum;
        }
        workgroupBarrier();
        var bin = 15u;
        for (; bin > 0u && bin_sums[bin] < missing; bin--) { missing -= bin_sums[bin]; }
        for (bin = 16u * bin + 15u; bin > 0u && atomicLoad(&bins[bin]) < missing; bin--) {
            missing -= atomicLoad(&bins[bin]);
        }
        found |= bin << shift;
